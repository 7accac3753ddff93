"""Reads a kernel's SASS for the two ways in which the assembler can spoil a loop of wgmmas."""

import re
import subprocess
import tempfile

_NO_RESULT = re.compile(r"ST|BRA|SYNCS|[UFD]?I?SETP|R2UR|WARP|BS|U[A-Z]|NOP|YIELD")


def sass_of(entry):
    """Addresses and instructions, from a file of the kernel cache."""
    from triton import knobs

    content = entry.read_bytes()
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(content[content.index(b"\x7fELF", 4) :])
        cubin.flush()
        text = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-sass", cubin.name], text=True)
    return [(int(at, 16), line) for at, line in re.findall(r"/\*([0-9a-f]{4,})\*/\s+(?:@\S+ )?(.*?) ?;", text)]


def main_loop(sass):
    """The shortest backward jump around all wgmmas. A loop of one turn has none."""
    wgmmas = [at for at, line in sass if "GMMA" in line]
    jumps = [(int(found[1], 16), at) for at, line in sass if (found := re.match(r"BRA.*0x(\w+)", line))]
    around = [(start, end) for start, end in jumps if start <= wgmmas[0] and wgmmas[-1] < end]
    start, end = min(around, key=lambda jump: jump[1], default=(wgmmas[0], wgmmas[-1]))
    return [line for at, line in sass if start <= at <= end]


def _written(line):
    found = re.match(r"(\S+) (?:!?P\w+, )?R(\d+)", line)
    if not found or _NO_RESULT.match(line):
        return set()
    count = 4 if ".128" in found[1] else 2 if re.search(r"\.64|\.WIDE|CS2R$", found[1]) else 1
    return set(range(int(found[2]), int(found[2]) + count))


def overwritten_fragments(loop):
    """The instructions that write a register which a running wgmma may still read as A."""
    running, opened, found = [], set(), []
    for line in loop * 2:
        if wgmma := re.match(r"\wGMMA\S* R\d+, R(\d+)", line):
            opened |= set(range(int(wgmma[1]), int(wgmma[1]) + 4))
            if "gsb0" in line:
                running.append(opened)
                opened = set()
        elif wait := re.match(r"WARPGROUP.DEPBAR.LE gsb0, 0x(\d)", line):
            running = running[max(len(running) - int(wait[1]), 0) :]
        elif _written(line) & opened.union(*running):
            found.append(line)
    return found
