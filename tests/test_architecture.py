import ast
import re
import subprocess
import sys
from pathlib import Path

import follmer

ROOT = Path(follmer.__file__).parent


def imported_parts(file):
    for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
        if isinstance(node, ast.Import | ast.ImportFrom):
            assert not getattr(node, "level", 0), f"{file.name} has a relative import"
            stem = f"{node.module}." if isinstance(node, ast.ImportFrom) else ""
            names = (f"{stem}{alias.name}".split(".") for alias in node.names)
            yield from (
                name[1] for name in names if name[0] == "follmer" and name[1:] not in ([], ["__version__"])
            )


def test_imports_point_down_the_manuals_table():
    table = (ROOT.parent / "docs" / "architecture.md").read_text(encoding="utf-8").split("\n## ")[0]
    first_cells = re.findall(r"^\| (`.*?) \|", table, re.MULTILINE)
    order = ["__init__", "__main__", *re.findall(r"`(\w+)", " ".join(first_cells))]
    for file in ROOT.rglob("*.py"):
        own = file.relative_to(ROOT).parts[0].removesuffix(".py")
        for part in imported_parts(file):
            assert order.index(part) >= order.index(own), f"{file.relative_to(ROOT)} imports {part}"
        assert own in order
        assert own != "kernels" or set(imported_parts(file)) <= {own}


def test_the_engine_loads_no_reader_or_writer_of_files():
    modules = [f"follmer.engine.{file.stem}" for file in ROOT.glob("engine/[!_]*.py")]
    code = f"import sys, {', '.join(modules)}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], cwd=ROOT.parent, text=True).split()
    assert "follmer.engine.sampling" in loaded
    assert not {"follmer.tables.reader", "follmer.tables.writer", "pyarrow", "pandas"} & set(loaded)
