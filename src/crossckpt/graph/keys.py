"""The names under which a training graph is fed and read, beside those of the network's inputs and outputs."""


def mask(name: str) -> str:
    """Fed: which time steps of this input are real, or a factor for each of this output's labels."""
    return f"<mask>{name}"


def share(output: str) -> str:
    """Fed: what multiplies this output's summed loss in place of its own divisor, where a batch is part of a step."""
    return f"<share>{output}"


def penalty_share(divided_by_rows: bool) -> str:
    """Fed: the same for the penalties."""
    return f"<penalty share>{divided_by_rows}"


def factor(title: str) -> str:
    """Fed: a regularizer's multiplier in this step."""
    return f"<factor>{title}"


def given(title: str, what: str) -> str:
    """Fed: an array that a regularizer works out from the batch."""
    return f"<given>{title}/{what}"


def slope(layer: str) -> str:
    """Fed: the gradient, at this layer's output, of terms that are computed outside the graph."""
    return f"<slope>{layer}"


def layer(name: str) -> str:
    """Read: this layer's output."""
    return f"<layer>{name}"


def loss(output: str) -> str:
    """Read: this output's loss."""
    return f"<loss>{output}"


def term(title: str) -> str:
    """Read: a regularizer's term, before its multiplier."""
    return f"<term>{title}"


def kept(name: str) -> str:
    """The tensor name of an entry of `Checkpoint.kept`, while the engine holds it."""
    return f"<kept>{name}"


# Fed: the weights of the logits' log-probabilities in what an adversarial search climbs.
TARGETS = "<targets>"
# Each row's domain. It travels with a batch, and no graph is fed it.
DOMAIN = "<domain>"
