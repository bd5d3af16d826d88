"""Prints the oldest release series of each package that pyproject.toml allows, as constraints for pip."""

import re
import tomllib
from pathlib import Path

project = tomllib.loads((Path(__file__).resolve().parents[2] / "pyproject.toml").read_text("utf-8"))["project"]
for group in (project["dependencies"], *project["optional-dependencies"].values()):
    for requirement in group:
        if (found := re.match(r"([\w-]+)(?:\[.*\])?>=([\d.]+)", requirement)) and found[1] != "torch":
            print(f"{found[1]}=={found[2]}.*")
