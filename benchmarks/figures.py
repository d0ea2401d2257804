"""Rewrites every table and plot in README.md and docs from benchmarks/results. It needs no GPU."""

from benchmarks import plots, tables


def main() -> None:
    for page in tables.PAGES:
        page.write_text(tables.refreshed(page.read_text()))
        print(page.relative_to(tables.ROOT))
    for name, draw in plots.PLOTS.items():
        path = tables.ROOT / "docs" / "plots" / f"{name}.png"
        draw().savefig(path, dpi=100, metadata={"Software": None})
        print(path.relative_to(tables.ROOT))


if __name__ == "__main__":
    main()
