"""Jet-RL's arithmetic from torch's own cast, a block at a time. It shares no code with ours."""

import copy

import torch


def round_blocks(x, height, width):
    result = torch.empty_like(x)
    for top in range(0, x.shape[0], height):
        for left in range(0, x.shape[1], width):
            at = slice(top, top + height), slice(left, left + width)
            scale = x[at].abs().max().clamp(min=2.0**-100) * (1 / 448)
            result[at] = (x[at] / scale).to(torch.float8_e4m3fn).float() * scale
    return result


def oracle_model(model):
    def round_input(module, arguments):
        return round_blocks(arguments[0].flatten(0, -2), 1, 128).view(arguments[0].shape)

    model = copy.deepcopy(model)
    for name, parameter in model.named_parameters():
        parameter.data = parameter.data.bfloat16().float()
        if name.endswith("proj.weight"):
            parameter.data = round_blocks(parameter.data, 128, 128)
            model.get_submodule(name.removesuffix(".weight")).register_forward_pre_hook(round_input)
    return model


def cosine(ours, theirs):
    a, b = (torch.cat([part.flatten() for part in x]).double() for x in (ours, theirs))
    return float(a @ b / a.norm() / b.norm())
