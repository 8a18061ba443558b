from sb3_trust import __version__

project = "sb3_trust"
release = __version__
extensions = ["myst_parser", "sphinx.ext.autodoc"]
exclude_patterns = ["_build"]
myst_heading_anchors = 3
autodoc_typehints = "none"
autodoc_member_order = "bysource"
html_theme_options = {"page_width": "1150px"}
html_show_copyright = False
