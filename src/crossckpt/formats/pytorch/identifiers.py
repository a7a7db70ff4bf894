"""Names from a file, made fit to stand in Python source."""

import keyword
import re

# add_module refuses a name that the module already has. The last two are the generated Model's own.
MODULE_ATTRIBUTES = frozenset({
    "T_destination", "add_module", "apply", "bfloat16", "buffers", "call_super_init", "children", "compile", "cpu",
    "cuda", "double", "dump_patches", "eval", "extra_repr", "float", "forward", "get_buffer", "get_extra_state",
    "get_parameter", "get_submodule", "half", "ipu", "load_state_dict", "modules", "mtia", "named_buffers",
    "named_children", "named_modules", "named_parameters", "parameters", "register_backward_hook", "register_buffer",
    "register_forward_hook", "register_forward_pre_hook", "register_full_backward_hook",
    "register_full_backward_pre_hook", "register_load_state_dict_post_hook", "register_load_state_dict_pre_hook",
    "register_module", "register_parameter", "register_state_dict_post_hook", "register_state_dict_pre_hook",
    "requires_grad_", "set_extra_state", "set_submodule", "share_memory", "state_dict", "to", "to_empty", "train",
    "training", "type", "xpu", "zero_grad", "_modules", "_parameters", "_buffers", "input_shapes", "output_names",
})  # fmt: skip
_LONGEST = 48


def is_identifier(name: str) -> bool:
    """ASCII only, since Python normalizes other letters; and no leading double underscore, which a class mangles."""
    return name.isascii() and name.isidentifier() and not keyword.iskeyword(name) and not name.startswith("__")


def identifier(name: str) -> str:
    text = re.sub(r"[^A-Za-z0-9]+", "_", name)[:_LONGEST].strip("_")
    is_usable = is_identifier(text) and text not in MODULE_ATTRIBUTES
    return text if is_usable else f"layer_{text}".rstrip("_")
