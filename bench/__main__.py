"""`python -m bench GROUP NAME ...` runs bench/GROUP/NAME.py as a script. With no name, it lists them."""

import ast
import pkgutil
import runpy
import sys
from pathlib import Path

GROUPS = ("speed", "accuracy", "papers")


def benchmarks(group: str) -> dict[str, str]:
    """The first line of each benchmark's docstring, by name. Nothing is imported."""
    folder = Path(__file__).parent / group
    found = {}
    for module in pkgutil.iter_modules([str(folder)]):
        if not module.name.startswith("_"):
            file = folder / module.name / "__init__.py" if module.ispkg else folder / f"{module.name}.py"
            found[module.name] = (ast.get_docstring(ast.parse(file.read_bytes())) or "").partition("\n")[0]
    return found


def main(group: str = "", name: str = "", *arguments: str) -> int:
    if group == "figures":
        from bench.common.figures import write_figures

        write_figures()
        return 0
    if group in GROUPS and name in benchmarks(group):
        sys.argv[1:] = arguments
        runpy.run_module(f"bench.{group}.{name}", run_name="__main__", alter_sys=True)
        return 0
    print("usage: python -m bench GROUP NAME [ARGUMENTS], or python -m bench figures\n")
    for listed in [group] if group in GROUPS else GROUPS:
        for benchmark, summary in benchmarks(listed).items():
            print(f"  {f'{listed} {benchmark}':32} {summary}")
    return 2 if name or group not in ("", "-h", "--help", *GROUPS) else 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
