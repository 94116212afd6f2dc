"""Which of verl's example scripts pass the adapter's refusals: `python -m bench.verl_recipes VERL`.

Run it where verl is installed, with the path of a checkout that you trust. Bash runs each GPU
script that makes rollouts, with no programs on its path, to learn its command line. Its settings
go on top of the installed verl's defaults, with `rollout.name=rollout_engine`, and the adapter
checks the result. Reward and teacher models stay on the engine that the script names. Nothing is
trained, and neither memory nor the settings of verl's trainer are checked.
"""

import argparse
import copy
import re
import shutil
import subprocess
import tempfile
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from types import SimpleNamespace
from typing import Any

from hydra import compose, initialize_config_module
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.errors import InstantiationException
from omegaconf import OmegaConf
from verl.utils.config import omega_conf_to_dataclass
from verl.utils.model import update_model_config

from bench.verl_models import MODELS, PICKLED
from rollout_engine import RolloutEngineError
from rollout_engine.adapters.verl.config import settings_of, trainer_dtype
from rollout_engine.adapters.verl.model import check_model, hf_overrides
from rollout_engine.models.registry import model_spec
from rollout_engine.models.vision import VisionConfig
from rollout_engine.weights.configs import make_config

_WITHOUT_GPU_ROLLOUTS = re.compile(r"ascend|_npu_|^sft/")
_DATA_WITH_IMAGES = re.compile(r"geo3k|openr1mm|video")
_ASKED_OF_THE_USER = {"LORA_ADAPTER_PATH": "adapter", "KIMI_K2_6_MODEL_PATH": "Kimi-K2.6"}
_RECORDER = """
set() { :; }
record() {
    case " $* " in
        *" -m verl."*) printf '%s\\0' "$@" >"$HOME/command" ;;
        *) return 1 ;;
    esac
}
python() { record "$@"; }
python3() { record "$@"; }
uv() { record "$@"; }
tee() { :; }
source "$0"
"""


def command_of(script: Path) -> list[str]:
    """verl's module and its arguments. Empty if the script starts none."""
    with tempfile.TemporaryDirectory() as home:
        subprocess.run(
            [shutil.which("bash") or "bash", "-c", _RECORDER, script.resolve()],
            env={"HOME": home, "PATH": home, **_ASKED_OF_THE_USER},
            cwd=home,
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=60,
        )
        if not (path := Path(home, "command")).exists():
            return []
        words = path.read_text().split("\0")[:-1]
    return words[words.index("-m") + 1 :]


def configured(defaults: Any, command: list[str]) -> Any:
    """The training back ends are left as they are, since some are not part of verl."""
    config, words = copy.deepcopy(defaults), [w for w in command[1:] if not w.startswith("--")]
    for override in OverridesParser.create().parse_overrides(words):
        if override.key_or_group.startswith(("actor_rollout_ref.", "data.")):
            OmegaConf.update(config, override.key_or_group, override.value(), force_add=True)
    config.actor_rollout_ref.rollout.name = "rollout_engine"
    return config


def has_pictures(config: Any) -> bool:
    return bool(_DATA_WITH_IMAGES.search(str(config.data.train_files)))


def obstacles(config: Any) -> Iterator[str]:
    try:
        rollout = omega_conf_to_dataclass(config.actor_rollout_ref.rollout)
    except InstantiationException as error:
        yield f"verl itself refuses it: {error.__cause__}"
        return
    model = config.actor_rollout_ref.model
    if (name := Path(model.path).name) in PICKLED:
        yield "its checkpoint has only pickled weights"
    try:
        stored = make_config(MODELS[name], {})
        asked = OmegaConf.to_object(model.override_config)
        assert isinstance(asked, dict)
        update_model_config(used := copy.deepcopy(stored), asked.get("model_config", asked))
        trained = SimpleNamespace(override_config=asked, hf_config=used)
        spec = model_spec(make_config(MODELS[name], hf_overrides(rollout, trained, stored)))
        check_model(rollout, settings_of(rollout, model, trainer_dtype(config)), spec)
        if has_pictures(config) and not VisionConfig.of(SimpleNamespace(**MODELS[name])):
            yield "its data has images or video, and the engine runs no tower of its model"
    except RolloutEngineError as error:
        yield str(error).partition("; supported: ")[0]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=Path, help="of verl")
    checkout = parser.parse_args().checkout
    if not (examples := checkout / "examples").is_dir():
        parser.error(f"{examples} is not a folder")
    with initialize_config_module("verl.trainer.config", version_base=None):
        defaults = compose("ppo_trainer")
    found: dict[str, list[str]] = {}
    on_pictures = 0
    for script in sorted(examples.rglob("*.sh")):
        if _WITHOUT_GPU_ROLLOUTS.search(name := script.relative_to(examples).as_posix()):
            continue
        if command := command_of(script):
            found[name] = list(obstacles(config := configured(defaults, command)))
            if not (checkout / f"{command[0].replace('.', '/')}.py").exists():
                found[name].append(f"it starts {command[0]}, which verl lacks")
            on_pictures += has_pictures(config) and not found[name]
            print(f"{name}: {'; and '.join(found[name]) or 'passes'}", flush=True)
        else:
            print(f"{name}: not counted, since it does not start verl")

    verdicts = list(found.values())
    print(f"\n{verdicts.count([])} of {len(verdicts)} scripts pass.")
    print(f"{on_pictures} of those have images or video. Obstacles, with their scripts:")
    for obstacle, count in Counter(each for own in verdicts for each in own).most_common():
        print(f"{count:4} {obstacle}")


if __name__ == "__main__":
    main()
