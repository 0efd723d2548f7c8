"""One module for each architecture, named as GGUF names it. Each has `build(network)`."""

from jmodels_cli.architectures import gemma3, llama
from jmodels_cli.architectures.layers import Network
from jmodels_cli.errors import JModelsError
from jmodels_cli.files.gguf_file import GGUFFile

BUILDERS = {"llama": llama.build, "gemma3": gemma3.build}


def build_network(file: GGUFFile, policy: str) -> Network:
    """Checks the file and lays the model out, without reading its matrices."""
    name = file.metadata.text("general.architecture")
    if name not in BUILDERS:
        raise JModelsError(f"unknown architecture {name!r}; jmodels runs {', '.join(BUILDERS)}")
    network = Network(file, name, policy)
    BUILDERS[name](network)
    network.weights.check_all_used()
    network.graph.finish()
    return network
