"""Run tensorpost and its peers in turns, and print medians, spread and ratios."""

from __future__ import annotations

import argparse
import re
import warnings
from pathlib import Path

from benchmarks import (
    chart,
    collective,
    files,
    in_memory,
    loading,
    loopback,
    namespaces,
    pickles,
    scale,
    shards,
    shrinking,
    sweep,
    values,
    versions,
    views,
)

DOCS = Path(__file__).parents[1] / "docs"
GROUPS = {
    group.__name__: group
    for group in (
        in_memory.model,
        values.small,
        sweep.types,
        sweep.calls,
        sweep.growth,
        views.views,
        in_memory.imports,
        loopback.loopback,
        files.files,
        files.background,
        files.s3,
        files.merging,
        loading.casting,
        pickles.pickles,
        shrinking.deltas,
        versions.versions,
        shrinking.compression,
        shrinking.quantization,
        collective.collective,
        shards.shards,
        shards.runs,
        scale.scale,
        namespaces.distance,
        namespaces.nvflare,
    )
}
NEED_ROOT = ("distance", "nvflare")


def record(name: str, tables: list[str]) -> None:
    page = DOCS / "performance.md"
    slot = re.compile(rf"(<!-- {name} -->).*?(<!-- end -->)", re.DOTALL)
    text = slot.sub(
        lambda found: "\n\n".join([found[1], *tables, found[2]]), page.read_text("utf-8")
    )
    page.write_text(text, "utf-8")
    if name in ("model", "small"):
        chart.draw(first_table(text, "model"), first_table(text, "small"), DOCS / "chart.svg")


def first_table(page: str, name: str) -> list[list[str]]:
    lines = page.partition(f"<!-- {name} -->")[2].split("\n\n")[1].splitlines()
    return [line[2:-2].split(" | ") for line in lines[2:]]


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    choices = (
        f"of {', '.join(GROUPS)}; by default all but {' and '.join(NEED_ROOT)}, which need root"
    )
    parser.add_argument("groups", nargs="*", help=choices)
    parser.add_argument(
        "--write", action="store_true", help="put the tables in docs/performance.md"
    )
    arguments = parser.parse_args()
    if not set(arguments.groups) <= set(GROUPS):
        parser.error(f"groups are {choices}")
    warnings.simplefilter("ignore")
    for name in arguments.groups or [name for name in GROUPS if name not in NEED_ROOT]:
        tables = []
        for table in GROUPS[name]():
            print(table, end="\n\n", flush=True)
            tables.append(table)
        if arguments.write:
            record(name, tables)


if __name__ == "__main__":
    main()
