"""One reader a format. Each returns a list of episodes, which `Demonstrations` then checks."""
