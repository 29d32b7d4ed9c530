"""Runs the manual's commands and examples, and checks its links.

    python tests/docs/check_docs.py target/release/shardwright [--update] [PAGE...]

It needs a Python with the `shardwright` package, JAX, Flax and Optax. Each page has a scratch folder with a copy of
`examples/`. Its `sh` and `python` blocks run there in order, and the latter share their variables. A comment on the line
before a block changes that:

    <!-- skip: REASON -->           The block is not run.
    <!-- skip WORDS: REASON -->     Its lines that start with these words are not run.
    <!-- status 1 -->               It must end with this exit status.
    <!-- output -->                 It is an excerpt of what the block before it printed. `...` stands for the rest.

`--update` rewrites the lines of an excerpt of which only the figures have changed.
"""

import argparse
import contextlib
import io
import os
import re
import shutil
import subprocess
import sys
import tempfile
import traceback
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

ROOT = Path(__file__).resolve().parents[2]
BLOCK = re.compile(
    r"^(?:<!-- (?P<mark>[^\n]*) -->\n)?```(?P<language>\w*)\n(?P<code>.*?)^```$", re.MULTILINE | re.DOTALL
)
# A block that installs, downloads or calls other hosts is never run by oversight.
OUTWARD = re.compile(r"^(?:cargo|maturin|apt-get|hf|curl|wget) |pip install|--coordinator", re.MULTILINE)
FIGURE = re.compile(r"[-+]?\d[\d.]*(?: (?:[num]?s|[KMGT]iB|B|[kMGTPE]?FLOP|million|billion)\b)?")


@dataclass
class Block:
    line: int
    mark: str
    language: str
    code: str


def blocks(text: str) -> Iterator[Block]:
    for match in BLOCK.finditer(text):
        line = text.count("\n", 0, match.start("code")) + 1
        yield Block(line, match["mark"] or "", match["language"], match["code"])


def anchors(page: Path) -> set[str]:
    """Returns the names that GitHub gives to a page's headings."""
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text()), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading.lower()).replace(" ", "-") for heading in headings}


def links(page: Path) -> Iterator[tuple[Path, str]]:
    prose = re.sub(r"`[^`\n]*`", "", BLOCK.sub("", page.read_text()))
    for link in re.findall(r"\]\((?!https?:)([^)\s]+)\)", prose):
        path, _, anchor = link.partition("#")
        yield (page.parent / path).resolve() if path else page, anchor


def link_faults(pages: list[Path]) -> Iterator[str]:
    for page in pages:
        for target, anchor in links(page):
            if not target.exists() or (anchor and anchor not in anchors(target)):
                yield f"{page}: a link leads nowhere: {target}#{anchor}"
        if re.search(r"^ {4,}shardwright ", BLOCK.sub("", page.read_text()), re.MULTILINE):
            yield f"{page}: a command is indented, and would not be run; put it in an `sh` block"
    listed = {target for target, _ in links(ROOT / "README.md")}
    yield from (f"{page}: the README does not list it" for page in pages[1:] if page not in listed)
    for source in ROOT.glob("[a-z]*/"):
        if source.name != "target":
            for file in (file for kind in ("rs", "py") for file in source.rglob(f"*.{kind}")):
                named = re.findall(r"(?<![\w/])docs/[\w/-]+\.md", file.read_text())
                yield from (f"{file}: there is no {name}" for name in named if not (ROOT / name).exists())


def execute(block: Block, variables: dict[str, Any]) -> tuple[int, str]:
    """Returns the exit status of a block, and what it printed."""
    if block.language == "sh":
        command = ["bash", "-euo", "pipefail", "-c", block.code]
        done = subprocess.run(command, check=False, input=b"", stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        return done.returncode, done.stdout.decode()
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        try:
            exec(compile(block.code, "example.py", "exec"), variables)  # noqa: S102
        except Exception:  # noqa: BLE001
            return 1, traceback.format_exc()
    return 0, printed.getvalue()


def counterparts(block: Block, printed: str) -> Iterator[tuple[int, str, str | None]]:
    """Yields each line of an excerpt with its number, and the next printed line that is the same but for figures."""
    rest = printed.splitlines()
    for number, line in enumerate(block.code.splitlines(), block.line):
        if line.strip() not in ("", "..."):
            alike = [
                at for at, other in enumerate(rest) if FIGURE.sub("", other).split() == FIGURE.sub("", line).split()
            ]
            at = rest.index(line) if line in rest else next(iter(alike), None)
            yield number, line, None if at is None else rest[at]
            rest = rest if at is None else rest[at + 1 :]


def run_page(page: Path, binary: Path, update: bool) -> list[str]:
    """Returns the faults of a page's blocks. It takes over its process."""
    text, faults, printed = page.read_text(), [], ""
    lines = text.split("\n")
    variables: dict[str, Any] = {}
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch).resolve()
        shutil.copytree(ROOT / "examples", folder / "examples")
        (folder / "bin").mkdir()
        (folder / "bin" / "shardwright").symlink_to(binary)
        os.environ["PATH"] = os.pathsep.join([str(folder / "bin"), os.path.dirname(sys.executable), os.environ["PATH"]])
        os.chdir(folder)
        sys.path.insert(0, str(folder))
        for block in blocks(text):
            if skip := re.fullmatch(r"skip ?(.*?): \S.*", block.mark):
                block.code = "".join(line for line in block.code.splitlines(True) if not line.startswith(skip[1]))
            elif not re.fullmatch(r"|output|status \d", block.mark):
                faults.append(f"{page}:{block.line}: unknown mark `{block.mark}`")
            if block.language == "sh" and OUTWARD.search(block.code):
                faults.append(f"{page}:{block.line}: this reaches outside the scratch folder; mark it `skip`")
            elif block.language in ("sh", "python"):
                status, printed = execute(block, variables)
                printed = printed.replace(f"{folder}/", "")
                if status != (int(block.mark[-1]) if block.mark.startswith("status") else 0):
                    return [*faults, f"{page}:{block.line}: exit status {status}\n{printed[-2000:]}"]
            elif block.mark == "output":
                for number, line, actual in counterparts(block, printed):
                    if actual is None:
                        faults.append(f"{page}:{number}: this was not printed:\n{line}\nbut this was:\n{printed}")
                        break
                    if actual != line and not update:
                        faults.append(f"{page}:{number}: see --update, for this is now:\n{actual}")
                    lines[number - 1] = actual
            elif block.code.startswith("shardwright "):
                faults.append(f"{page}:{block.line}: a command would not be run; put it in an `sh` block")
    if update:
        page.write_text("\n".join(lines))
    return faults


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("binary", type=Path)
    parser.add_argument("pages", type=Path, nargs="*", help="the pages to run; by default, all")
    parser.add_argument("--update", action="store_true", help="bring the figures in excerpts up to date")
    args = parser.parse_intermixed_args()
    pages = [ROOT / "README.md", ROOT / "examples" / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
    chosen = [page.resolve() for page in args.pages] or pages
    faults = list(link_faults(pages))
    # A fresh process for each page, since JAX's settings hold for a whole one.
    with ProcessPoolExecutor(2, max_tasks_per_child=1) as pool:
        for found in pool.map(partial(run_page, binary=args.binary.resolve(), update=args.update), chosen):
            faults += found
    print(*faults, f"{len(chosen)} pages run, {len(faults)} faults", sep="\n")
    return 1 if faults else 0


if __name__ == "__main__":
    sys.exit(main())
