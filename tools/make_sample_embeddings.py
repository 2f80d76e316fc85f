"""Rebuilds the sample embeddings that ship with gpunb. Needs `pip install sentence-transformers`.

The texts are the first paragraphs of docstrings in Python 3.11's standard library (Python Software
Foundation), and the model is sentence-transformers/all-MiniLM-L6-v2. Only the vectors are kept.
"""

import ast
import sysconfig
from pathlib import Path

import numpy as np
from sentence_transformers import SentenceTransformer

VECTORS, QUERIES = 1200, 100
TARGET = Path(__file__).parents[1] / "gpunb/experiments/retrieval/sample_embeddings.npz"


def docstring_openings() -> list[str]:
    openings = set()
    for module in Path(sysconfig.get_path("stdlib")).glob("*.py"):
        for node in ast.walk(ast.parse(module.read_bytes())):
            if isinstance(node, ast.FunctionDef | ast.ClassDef):
                words = (ast.get_docstring(node) or "").partition("\n\n")[0].split()
                if len(words) >= 6:
                    openings.add(" ".join(words))
    return sorted(openings)


if __name__ == "__main__":
    texts = np.random.default_rng(0).choice(docstring_openings(), VECTORS + QUERIES, replace=False)
    model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2")
    embedded = model.encode(texts.tolist()).astype(np.float16)
    np.savez_compressed(TARGET, vectors=embedded[:VECTORS], queries=embedded[VECTORS:])
