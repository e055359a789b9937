"""Imports point down the layers, and no package uses another's private names."""

import ast
import re
from collections import defaultdict

import pytest
from support import TESTS

# From the bottom up. Packages in one layer do not import each other.
KINDS_CORE, KIND = "any other folder of _core", "any other folder"
LAYERS = [
    {"errors", "importing", "wording", "_core"},
    {"_core.base"},
    {"_core.elements"},
    {KINDS_CORE},
    {"store"},
    {"values"},
    {KIND},
    {"kinds"},
    {"workers"},
    {"checkpoint", "datasets", "loader", "pool"},
    {"writer"},
    {"__init__"},
    {"cli", "joblib", "torch"},
    {"__main__"},
]
OWNERS_OF_CORES = {"_core.arena": "workers"}
"""Any other belongs to the package of its name."""
DOCUMENTED = {
    "_asdict",
    "_current_frames",
    "_exit",
    "_field_defaults",
    "_fields",
    "_make",
    "_replace",
}
"""Python's own public names, despite their looks."""
HOOKS = {"_register_atexit", "_popen"}
"""Of `threading` and `multiprocessing`, which have no public counterparts of them."""


def layer_of(package):
    other = KINDS_CORE if package.startswith("_core.") else KIND
    return next(n for name in (package, other) for n, layer in enumerate(LAYERS) if name in layer)


def is_private(name):
    return name.startswith("_") and not name.endswith("__") and name not in DOCUMENTED | HOOKS


class Module:
    """A source file. Of Cython, only the imports and the private attributes are understood."""

    def __init__(self, root, path):
        self.root, self.path = root, path.relative_to(root)
        self.package = self.package_of(["shmres", *self.path.with_suffix("").parts])
        text = path.read_text()
        self.nodes = list(
            ast.walk(ast.parse(text if path.suffix in (".py", ".pyi") else as_python(text)))
        )

    def package_of(self, parts):
        """The package that a dotted name lies in, or None if it is not in shmres."""
        if parts[0] != "shmres":
            return None
        if parts[1:2] == ["_core"]:
            return ".".join(parts[1:3]) if self.root.joinpath(*parts[1:3]).is_dir() else "_core"
        top = self.root.joinpath(*parts[1:2])
        return (
            parts[1]
            if parts[1:] and (top.is_dir() or top.with_suffix(".py").exists())
            else "__init__"
        )

    def imports(self):
        """The line, the local name and the parts of the full name of all that is imported."""
        for node in self.nodes:
            if isinstance(node, ast.Import | ast.ImportFrom):
                base = node.module.split(".") if getattr(node, "module", None) else []
                if level := getattr(node, "level", 0):
                    base = [*("shmres", *self.path.parts)[:-level], *base]
                for alias in node.names:
                    yield node.lineno, alias.asname or alias.name, base + alias.name.split(".")

    def attributes(self):
        """The line, the owner's text and the name of each attribute that is used."""
        for node in self.nodes:
            match node:
                case (
                    ast.Attribute(value=owner, attr=name)
                    | ast.Call(
                        func=ast.Name(id="getattr" | "setattr" | "hasattr"),
                        args=[owner, ast.Constant(value=str(name)), *_],
                    )
                ):
                    yield node.lineno, ast.unparse(owner), name

    def own_names(self):
        """What it defines, and what its classes use of themselves, which may be inherited."""
        yield from (name for _, owner, name in self.attributes() if is_self(owner))
        for node in self.nodes:
            match node:
                case (
                    ast.FunctionDef(name=name)
                    | ast.ClassDef(name=name)
                    | ast.Name(name, ast.Store())
                ):
                    yield name

    def foreign_parameters(self):
        """The lines and names of parameters that are declared to be of another package's class."""
        foreign = {
            name
            for _, name, parts in self.imports()
            if self.package_of(parts) not in (None, self.package)
        }
        for node in self.nodes:
            if isinstance(node, ast.FunctionDef):
                for one in ast.walk(node.args):
                    if getattr(one, "annotation", None) and foreign & set(
                        re.findall(r"\w+", ast.unparse(one.annotation))
                    ):
                        yield from (
                            (line, one.arg) for line in range(node.lineno, node.end_lineno + 1)
                        )


def is_self(owner):
    return owner in ("self", "cls", "super()", "type(self)")


def as_python(cython):
    """The imports, headers and private names of a Cython file as Python, each on its own line."""
    code = re.sub(r'(?s)""".*?"""|#[^\n]*', lambda found: "\n" * found[0].count("\n"), cython)
    lines = defaultdict(list)
    for pattern, template in [
        (r"^ *from (\S+) c?import (\([^)]*\)|.*)", r"from \1 import \2"),
        (r"^ *c?import (.*)", r"import \1"),
        (r'^ *(?:cdef extern from|include) "(?!numpy/)(\w+)/', r"import shmres._core.\1"),
        (r"(\w*)\.(?!_core\b)(_\w+)", r"(\1).\2"),
        (r"^ *(?:c|cp)?def [^(=\n]*?\b(_\w+)", r"\1 = 0"),
    ]:
        for found in re.finditer(pattern, code, re.MULTILINE):
            lines[code.count("\n", 0, found.start())].append(
                " ".join(found.expand(template).split())
            )
    return "\n".join("; ".join(lines[number]) for number in range(code.count("\n") + 1))


def modules_in(root):
    suffixes = (".py", ".pyi", ".pyx", ".pxd")
    return [Module(root, path) for path in sorted(root.rglob("*")) if path.suffix in suffixes]


def wrong_imports(root):
    for module in modules_in(root):
        for line, _, parts in module.imports():
            target = module.package_of(parts)
            if target in (None, module.package):
                continue
            owner = OWNERS_OF_CORES.get(target, target.removeprefix("_core."))
            is_anothers_core = LAYERS[layer_of(target)] == {KINDS_CORE} and owner != module.package
            if layer_of(target) >= layer_of(module.package) or is_anothers_core:
                yield f"{module.path}:{line}: {module.package} imports {target}"


def private_uses(root):
    modules, own = modules_in(root), defaultdict(set)
    for module in modules:
        own[module.package].update(module.own_names())
    ours = set().union(*own.values())
    for module in modules:
        is_exempt = module.path.name == "internals.py"
        for line, _, parts in module.imports():
            target = module.package_of(parts)
            names = parts[2:] if parts[:2] == ["shmres", "_core"] else parts[1:]
            if (
                target != module.package
                and any(map(is_private, names))
                and (target or not is_exempt)
            ):
                yield f"{module.path}:{line}: {'.'.join(parts)}"
        foreign = set(module.foreign_parameters())
        libraries = {name for _, name, parts in module.imports() if not module.package_of(parts)}
        for line, owner, name in module.attributes():
            if not is_private(name) or is_self(owner):
                continue
            if owner.partition(".")[0] in libraries:
                is_allowed = is_exempt
            else:
                is_allowed = name in own[module.package] or (is_exempt and name not in ours)
            if not is_allowed or (line, owner) in foreign:
                yield f"{module.path}:{line}: {owner}.{name}"


def test_imports_point_down():
    offences = "\n".join(wrong_imports(TESTS.parent / "shmres"))
    assert not offences, offences


def test_no_class_imports_its_kind():
    for module in modules_in(TESTS.parent / "shmres"):
        if (
            module.path.name != "__init__.py"
            and (module.root / module.path).with_name("kind.py").exists()
        ):
            own = [parts[2] for _, _, parts in module.imports() if parts[1:2] == [module.package]]
            by_the_kind = (module.root / module.path).with_name("kind.py").read_text()
            is_imported = f"shmres.{module.package}.{module.path.stem} import" in by_the_kind
            assert not (is_imported and "kind" in own and module.package != "store"), module.path


def test_no_package_uses_anothers_private_names():
    offences = "\n".join(private_uses(TESTS.parent / "shmres"))
    assert not offences, offences


# Each line is put into a small package, in which "ring" and "heap" are kinds.
UPWARD = [
    ("store/a.py", "def f():\n    import shmres.values"),
    ("values/a.py", "from shmres import ring"),
    ("loader/a.py", "from shmres import Ring"),
    ("ring/a.py", "from ..heap import Heap"),
    ("ring/a.py", "from shmres._core.heap.calls import Core"),
    ("_core/base/a.pxd", "from shmres._core.elements.cells cimport (\n    a,\n    b)"),
    ("_core/ring/a.pyx", "cimport shmres._core.heap.state"),
    ("_core/ring/a.pyx", 'cdef extern from "heap/hash.h":'),
    ("_core/ring/a.pyx", "from shmres.store import spec"),
]
PRIVATE = [
    ("ring/a.py", "from shmres.store.resource import _unpickle"),
    ("loader/a.py", "ring._cells"),
    ("loader/a.py", "getattr(ring, '_cells')"),
    ("loader/a.py", "from shmres.ring import Ring\ndef f(self, ring: Ring): self._x = ring._x"),
    ("torch/a.py", "from torch.utils.data._utils import worker"),
    ("values/a.py", "import torch\nself._C = torch._C"),
    ("torch/internals.py", "ring._cells"),
    ("_core/ring/a.pyx", "cdef f(ring):\n    return ring._cells"),
    ("_core/ring/a.pxd", "from shmres._core.base.lock cimport _take"),
]
ALLOWED = [
    ("ring/a.py", "from shmres._core.ring.calls import Core\nother._cells, super()._bind()"),
    ("_core/ring/a.pyx", "from shmres._core.base.lock cimport take  # not ring._cells"),
    ("torch/internals.py", "from torch.utils.data._utils import worker\nloader._iterator"),
    ("cli/a.py", "from shmres import Ring\nrow._asdict()"),
]


@pytest.mark.parametrize(("name", "source"), UPWARD + PRIVATE + ALLOWED)
def test_the_checks_tell_right_from_wrong(name, source, tmp_path):
    cores = [f"_core/{folder}" for folder in ("base", "elements", "ring", "heap")]
    for folder in ("store", "values", "ring", "heap", "loader", "cli", "torch", *cores):
        (tmp_path / folder).mkdir(parents=True)
    (tmp_path / "ring/ring.py").write_text("self._cells = []")
    (tmp_path / name).write_text(source)
    found = [len(list(check(tmp_path))) > 0 for check in (wrong_imports, private_uses)]
    assert found == [(name, source) in UPWARD, (name, source) in PRIVATE]
