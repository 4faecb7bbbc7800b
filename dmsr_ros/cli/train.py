"""Train or fine-tune a model. Run the same command again to resume."""

import argparse
from dataclasses import replace
from pathlib import Path

from dmsr_ros.models import DICTIONARY_SUFFIX, NETWORK_SUFFIX, is_guided_model, model_files
from dmsr_ros.training.recipes import RECIPES, Recipe

OVERRIDES = {
    "steps": (int, "optimizer steps"),
    "minutes": (float, "train for this long, instead of a number of steps"),
    "learning_rate": (float, "peak learning rate"),
    "batch": (int, "crops in a step"),
    "crop": (int, "side of a crop, a multiple of 16"),
    "ratio": (float, "train for this ratio alone"),
    "shrink": (int, "shrink the frames first, for the coarse half of a cascade"),
    "rendered": (float, "fraction of the aligned crops that is rendered"),
    "rooms": (float, "fraction of crops from a rig of two cameras"),
    "processed": (float, "fraction of crops from sensors that smooth their depth"),
    "assets": (str, "a directory of further textures (*.jpg) and cut-out masks (*.png)"),
    "ghost_weight": (float, "weight of the loss on flying pixels"),
    "teacher": (str, "a model or file to distil on aligned, unsmoothed depth"),
    "seed": (int, "random seed"),
}


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("directories", nargs="+", type=Path, help="each with rgb/ and depth/")
    parser.add_argument("--out", required=True, type=Path, help="the weights file to write")
    parser.add_argument("--model", choices=RECIPES, default="realtime", help="the recipe")
    parser.add_argument("--init", nargs="+", default=[], help="a model or file to start from")
    parser.add_argument("--width", type=int, choices=(32, 64), help="of idfe")
    parts = ("cce", "dhlf", "chlf")
    parser.add_argument("--without", nargs="+", choices=parts, default=[], help="parts of idfe")
    parser.add_argument("--eight-bits", action="store_true", help="fine-tune --init for INT8")
    parser.add_argument("--compiled", action="store_true", help="use torch.compile, on a GPU")
    for name, (kind, description) in OVERRIDES.items():
        parser.add_argument("--" + name.replace("_", "-"), type=kind, help=description)


def run_command(options: argparse.Namespace) -> None:
    overrides = {name: value for name in OVERRIDES if (value := getattr(options, name)) is not None}
    switches = dict.fromkeys(options.without, False)
    switches |= {"width": options.width} if options.width else {}
    recipe = RECIPES[options.model]
    recipe = replace(recipe, options=recipe.options | switches, **overrides)
    recipe = replace(recipe, compiled=options.compiled, eight_bits=options.eight_bits)
    if options.eight_bits and not options.init:
        raise ValueError("--eight-bits fine-tunes trained weights: add --init")
    if switches and (options.init or recipe.architecture != "idfe"):
        raise ValueError("--width and --without apply to a new idfe network only")
    suffix = DICTIONARY_SUFFIX if recipe.architecture == "patch" else NETWORK_SUFFIX
    if options.out.suffix != suffix:
        raise ValueError(f"--out must end in {suffix} for --model {options.model}")
    if options.out.exists():
        raise ValueError(f"{options.out} exists, and is never overwritten: choose another name")
    if recipe.architecture == "patch":
        if options.init or recipe.ratio != 2:
            raise ValueError("a dictionary is built from scratch at ×2: omit --init and --ratio")
        from dmsr_ros.training.dictionary import train_dictionary

        train_dictionary(options.directories, options.out, recipe, options.command_line)
    else:
        _train_network(options, recipe)
    print(f"{options.out}: use it with model:={options.out.resolve()}")


def _train_network(options: argparse.Namespace, recipe: Recipe) -> None:
    from importlib.util import find_spec

    if not find_spec("torch"):
        raise ValueError("training needs torch: pip install 'torch>=2.9'")
    from dmsr_ros.training.loop import train_network
    from dmsr_ros.weights import read_weights

    if not all(map(is_guided_model, options.init)):
        raise ValueError("--init must name a network")
    start = [read_weights(model_files(name)[0]) for name in options.init]
    train_network(options.directories, options.out, recipe, start, options.command_line)
