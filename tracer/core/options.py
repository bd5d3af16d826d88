"""An option as data. One entry gives the flag, the Python keyword, the key of a suite and the suggested command."""

from collections.abc import Collection
from dataclasses import KW_ONLY, dataclass

JUDGING = ("trace", "plan", "sweep", "check")
WITH_DATA = (*JUDGING, "capture", "extract")
COMMON, DATA, OUTPUTS = "Common options", "Data", "Judging the outputs"
RUNTIME, REPORT = "Where the target runs", "The report"


@dataclass(frozen=True)
class Option:
    metavar: str
    help: str
    type: type = str  # or int, float, bool, list for a flag that can be repeated, or dict for KEY=VALUE
    section: str = ""  # its heading in --help
    _: KW_ONLY
    commands: Collection[str] = JUDGING
    flag: str = ""  # where that is not the keyword's name
    is_path: bool = False  # it names a file or folder that is read
    misuse: str = ""  # if only some models or targets use it: the words after its flag in the error for the others

    def flag_for(self, keyword: str) -> str:
        return self.flag or f"--{keyword.replace('_', '-')}"

    @property
    def turns_off(self) -> bool:
        """Whether its keyword is True unless the flag is given."""
        return self.flag.rpartition("/")[2].startswith("--no-")

    def is_given(self, value: object) -> bool:
        if self.type is bool:
            return value is not None and bool(value) != self.turns_off
        return bool(value) if isinstance(value, list | tuple | dict) else value is not None
