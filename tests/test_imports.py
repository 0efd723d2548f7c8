"""Imports point one way. Those within functions, and those for types alone, count too."""

import ast
import re
import sys
from graphlib import TopologicalSorter
from importlib.metadata import packages_distributions, requires
from pathlib import Path

import jmodels_cli

ROOT = Path(jmodels_cli.__file__).parent
# Each may import only those on later lines.
LAYERS = [
    ["__main__"],
    ["commands"],
    ["serving", "model"],
    ["measure"],
    ["generation"],
    ["store"],
    ["vision"],
    ["architectures"],
    ["engine", "chat"],
    ["tokenizer"],
    ["files"],
    ["system"],
    ["reporting", "options"],
    ["errors"],
]
DEPTHS = {name: depth for depth, names in enumerate(LAYERS) for name in names}
MODULES = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in ROOT.rglob("*.py")
    if path != ROOT / "__init__.py"
}


def imports_of(module):
    """Pairs of a module of ours and a name from it."""
    for node in ast.walk(ast.parse(MODULES[module].read_bytes())):
        if isinstance(node, ast.Import):
            assert not any(alias.name.startswith("jmodels_cli") for alias in node.names), module
        elif isinstance(node, ast.ImportFrom):
            package, _, source = node.module.partition(".")
            assert not node.level, module
            for alias in node.names if package == "jmodels_cli" else ():
                inner = f"{source}.{alias.name}".lstrip(".")
                if alias.name != "__version__":
                    yield inner if inner in MODULES else source, alias.name


def layer(module):
    return module.partition(".")[0]


def test_layers_import_downwards():
    assert set(map(layer, MODULES)) == DEPTHS.keys()
    for module in MODULES:
        for source, _ in imports_of(module):
            is_below = DEPTHS[layer(source)] > DEPTHS[layer(module)]
            assert is_below or layer(source) == layer(module), f"{module} imports {source}"


def test_no_modules_import_each_other():
    graph = {module: {source for source, _ in imports_of(module)} for module in MODULES}
    assert set(TopologicalSorter(graph).static_order()) >= MODULES.keys()


def test_only_the_engine_calls_c():
    users = {
        module for module in MODULES for _, name in imports_of(module) if name in ("ffi", "lib")
    }
    assert set(map(layer, users)) == {"engine"}


def test_only_the_system_package_depends_on_the_operating_system():
    posix = r"\b(fcntl|msvcrt|resource|termios|select)\.[a-zA-Z]|\.madvise\(|/proc/"
    posix += r"|sys\.platform|SIGALRM"
    posix += r"|os\.(sched_|sysconf|register_at_fork)|mmap\.(MAP|PROT|MADV)_|pthread_"
    users = {
        module for module, path in MODULES.items() if re.search(posix, path.read_text("utf-8"))
    }
    assert set(map(layer, users)) == {"system"}


def test_every_package_is_declared():
    owners = packages_distributions()
    declared = {re.match(r"[\w-]+", line)[0].replace("_", "-") for line in requires("jmodels-cli")}
    for module, path in MODULES.items():
        for name in re.findall(
            r"(?m)^\s*(?:import|from(?= \S+ import)) (\w+)", path.read_text("utf-8")
        ):
            if name not in {*sys.stdlib_module_names, "jmodels_cli", "tomllib"}:
                packages = {owner.lower().replace("_", "-") for owner in owners.get(name, [name])}
                assert packages & declared, f"{module} imports {name}"
