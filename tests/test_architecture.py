import ast
from pathlib import Path

import follmer

# A part may import only from its own line and earlier ones.
LAYERS = [
    {"kernels"},
    {"errors", "atomic", "progress"},
    {"tables"},
    {"engine"},
    {"statistics", "train", "export"},
    {"reports", "images", "jobs"},
    {"predictor", "replicates"},
    {"estimator", "bootstrap"},
    {"cli", "__init__", "__main__"},
]


def test_imports_point_one_way():
    root = Path(follmer.__file__).parent
    rank = {part: number for number, parts in enumerate(LAYERS) for part in parts}
    for file in root.rglob("*.py"):
        own = file.relative_to(root).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(file.read_text(encoding="utf-8"))):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("follmer."):
                assert rank[node.module.split(".")[1]] <= rank[own], f"{file.name} imports {node.module}"
