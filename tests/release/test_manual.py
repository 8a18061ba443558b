"""Every example, and every Python block of the README and the manual, runs, with training cut short."""

import re
import runpy
from pathlib import Path

import pytest
from stable_baselines3.common.base_class import BaseAlgorithm

from sb3_trust import certify

ROOT = Path(__file__).parents[2]
BLOCK = re.compile(r"(<!-- not run -->\s*)?^```python\n(.*?)^```", re.MULTILINE | re.DOTALL)


def blocks_of(page):
    return [code for skipped, code in BLOCK.findall(page.read_text(encoding="utf-8")) if not skipped]


PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/**/*.md"))] if blocks_of(page)]
EXAMPLES = sorted(ROOT.glob("examples/[!_]*.py"))


@pytest.fixture(autouse=True)
def short_runs_in_an_empty_folder(monkeypatch, tmp_path, quick_exports):
    setup_learn, trained = BaseAlgorithm._setup_learn, []

    def shortened(model, total_timesteps, *args, **kwargs):
        if hasattr(model, "learning_starts"):
            model.learning_starts = min(model.learning_starts, 100)
        if total_timesteps >= 300:
            trained.append(model)
        return setup_learn(model, min(total_timesteps, 300), *args, **kwargs)

    monkeypatch.setattr(BaseAlgorithm, "_setup_learn", shortened)
    monkeypatch.setitem(certify.__kwdefaults__, "max_episodes", 100)
    monkeypatch.setenv("MPLBACKEND", "Agg")
    monkeypatch.chdir(tmp_path)
    yield
    assert [type(model).__name__ for model in trained if not model._n_updates] == [], "these stopped before any update"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: str(page.relative_to(ROOT)))
def test_the_blocks_of_a_page_run_in_order(page):
    namespace = {"__name__": "__main__"}
    for number, code in enumerate(blocks_of(page), 1):
        exec(compile(code, f"{page.name}, block {number}", "exec"), namespace)


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda example: example.name)
def test_an_example_runs_and_leaves_its_result(example, monkeypatch, tmp_path, capsys):
    monkeypatch.setattr("sys.argv", [str(example)])
    runpy.run_path(str(example), run_name="__main__")
    assert capsys.readouterr().out or list(tmp_path.glob("output/*"))


@pytest.mark.parametrize(("page", "example"), [("tutorial", "certified_policy"), ("guides/plants", "oven")])
def test_a_page_that_walks_through_an_example_shows_its_code(page, example):
    source = (ROOT / "examples" / f"{example}.py").read_text(encoding="utf-8").splitlines()
    definitions = [code for code in blocks_of(ROOT / "docs" / f"{page}.md") if "def " in code]
    assert len(definitions) > 2 and set("".join(definitions).splitlines()) <= set(source)


def test_the_readme_and_the_first_page_recommend_the_same():
    table = re.compile(r"^\| You have .*?\n\n", re.MULTILINE | re.DOTALL)
    readme, index = (
        table.search((ROOT / page).read_text(encoding="utf-8"))[0] for page in ("README.md", "docs/index.md")
    )
    assert readme.replace("(docs/", "(") == index
