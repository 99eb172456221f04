"""How `gradcapture launch` starts the demo. No torch import."""

from gradcapture.config.schema import LaunchConfig
from gradcapture.demo import choices
from gradcapture.errors import ConfigError


def demo_command(config: LaunchConfig) -> tuple[int, list[str]]:
    """The number of processes, and the arguments for Python."""
    if config.args:
        raise ConfigError("args are for a script of your own. Add script=FILE, or leave them out.")
    model, parallel, nproc = choices.choose(config.model, config.parallel, config.nproc, config.fault)
    steps = choices.STEPS
    if config.capture.steps != "all":
        steps = max(steps, max(config.capture.steps) + 2)
    arguments = ["-m", "gradcapture.demo", f"--model={model}", f"--parallel={parallel}", f"--steps={steps}"]
    if config.fault:
        arguments.append(f"--fault={config.fault}")
    return nproc, arguments
