"""Keeps a wheel's C++ runtime apart from the system's, which PyTorch loads into the same process.

conda-forge's libraries need a newer libstdc++ than old systems have, so the wheel carries one. A
new file name would not do: the loader binds a symbol to the first library that has its name and
version, and would mix the two. So our copy's versions get names of their own.
"""

import struct
from pathlib import Path
from typing import Any

from elftools.elf.elffile import ELFFile
from elftools.elf.hash import ELFHashTable

# The beginnings of a library's versions, and new ones of the same lengths.
NEW_NAMES = {
    "libstdc++.so.6": {"GLIBCXX_": "PIPECXX_", "CXXABI_": "PIPABI_"},
    "libgcc_s.so.1": {"GCC_": "PIP_"},
}
UNIQUE, WEAK = 10, 2  # Bindings. The loader shares a unique symbol whatever its version.
# Where a version's hash is in Elf64_Verdef and in Elf64_Vernaux, and a binding in Elf64_Sym.
HASH_IN_DEFINITION, HASH_IN_NEED, INFO_IN_SYMBOL = 8, 0, 4


def versions_in(elf: Any) -> list[tuple[str, int, int]]:
    """For each that is defined or needed: its name, that name's offset in .dynstr, its hash's."""
    found = []
    if definitions := elf.get_section_by_name(".gnu.version_d"):
        at = definitions["sh_offset"]
        for version, names in definitions.iter_versions():
            name = next(names)
            found.append((name.name, name["vda_name"], at + HASH_IN_DEFINITION))
            at += version["vd_next"]
    if needs := elf.get_section_by_name(".gnu.version_r"):
        at = needs["sh_offset"]
        for library, names in needs.iter_versions():
            name_at = at + library["vn_aux"]
            for name in names:
                found.append((name.name, name["vna_name"], name_at + HASH_IN_NEED))
                name_at += name["vna_next"]
            at += library["vn_next"]
    return found


def use_private_runtime(path: Path, libraries: list[str]) -> None:
    """Renames the versions of those libraries, which the file needs or is."""
    new_names = [pair for name in libraries for pair in NEW_NAMES.get(name, {}).items()]
    image = bytearray(path.read_bytes())
    with path.open("rb") as file:
        elf = ELFFile(file)
        strings = elf.get_section_by_name(".dynstr")["sh_offset"]
        for name, name_at, hash_at in versions_in(elf):
            for old, new in new_names:
                if name.startswith(old):
                    image[strings + name_at : strings + name_at + len(new)] = new.encode()
                    struct.pack_into(
                        "<I", image, hash_at, ELFHashTable.elf_hash(name.replace(old, new))
                    )
        symbols = elf.get_section_by_name(".dynsym")
        first = symbols["sh_offset"] + INFO_IN_SYMBOL
        for at in range(first, first + symbols["sh_size"], symbols["sh_entsize"]):
            if image[at] >> 4 == UNIQUE:
                image[at] = WEAK << 4 | image[at] & 0xF
    path.write_bytes(image)
