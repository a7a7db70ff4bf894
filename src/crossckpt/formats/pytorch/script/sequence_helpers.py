"""The helpers for sequences and their masks. The note in helpers.py holds for these too: never change one."""

SEQUENCE_HELPERS = '''
class Unrolled(nn.Module):
    """nn.LSTM, nn.GRU or nn.RNN with batch_first, step by step, for the variants that torch lacks.

    An activation is (function, *settings). A mask of [batch, time] multiplies the output and the state at each step.
    """

    def __init__(
        self, cell, input_size, hidden_size, num_layers=1, bidirectional=False, biases=2, peepholes=False,
        reset_after=True, activation=(torch.tanh,), gate_activation=(torch.sigmoid,),
    ):
        super().__init__()
        self.cell, self.input_size, self.hidden_size, self.num_layers = cell, input_size, hidden_size, num_layers
        self.bidirectional, self.biases, self.peepholes = bidirectional, biases, peepholes
        self.reset_after, self.activation, self.gate_activation = reset_after, activation, gate_activation
        rows = {"lstm": 4, "gru": 3, "rnn": 1}[cell] * hidden_size
        for level in range(num_layers):
            width = hidden_size * (1 + bidirectional) if level else input_size
            shapes = {"weight_ih": (rows, width), "weight_hh": (rows, hidden_size)}
            shapes.update({name: (rows,) for name in ["bias_ih", "bias_hh"][:biases]})
            shapes.update({"weight_peephole": (3, hidden_size)} if peepholes else {})
            for suffix in ["", "_reverse"][: 1 + bidirectional]:
                for name, shape in shapes.items():
                    values = (2 * torch.rand(shape) - 1) / hidden_size**0.5
                    self.register_parameter(f"{name}_l{level}{suffix}", nn.Parameter(values))

    def forward(self, x, states=None, mask=None):
        """Returns the sequence, and the final (h, c) of each level and direction in turn."""
        zeros, finals = x.new_zeros(x.size(0), self.hidden_size), []
        for level in range(self.num_layers):
            sequences = []
            for suffix in ["", "_reverse"][: 1 + self.bidirectional]:
                names = ("weight_ih", "bias_ih", "weight_hh", "bias_hh", "weight_peephole")
                weight, bias, *others = [getattr(self, f"{name}_l{level}{suffix}", None) for name in names]
                h, c = (zeros, zeros) if states is None else states[len(finals)]
                steps = list(F.linear(x, weight, bias).unbind(1))
                for t in reversed(range(len(steps))) if suffix else range(len(steps)):
                    h, c = self.step(steps[t], h, c, *others)
                    if mask is not None:
                        h, c = h * mask[:, t, None], c * mask[:, t, None]
                    steps[t] = h
                sequences.append(torch.stack(steps, 1))
                finals.append((h, c))
            x = torch.cat(sequences, 2)
        return x, tuple(finals)

    def step(self, from_x, h, c, weight, bias, peepholes):
        def squash(z):
            return self.activation[0](z, *self.activation[1:])

        def gate(z):
            return self.gate_activation[0](z, *self.gate_activation[1:])

        from_h = F.linear(h, weight, bias)
        if self.cell == "rnn":
            return squash(from_x + from_h), c
        if self.cell == "gru":
            (r, z, _), n = (from_x + from_h).chunk(3, 1), slice(2 * self.hidden_size, None)
            recalled = gate(r) * from_h[:, n] if self.reset_after else F.linear(gate(r) * h, weight, bias)[:, n]
            return (1 - gate(z)) * squash(from_x[:, n] + recalled) + gate(z) * h, c
        i, f, g, o = (from_x + from_h).chunk(4, 1)
        into_i, into_f, into_o = (0, 0, 0) if peepholes is None else peepholes
        c = gate(f + into_f * c) * c + gate(i + into_i * c) * squash(g)
        return gate(o + into_o * c) * squash(c), c


def self_attention(x, heads, projections=(), mask=None, causal=False, dropout=0.0, training=False):
    """`projections` holds (weight, bias) for the query, key and value, apart or packed in one, and for the output."""
    parts = [F.linear(x, *projection) for projection in projections[:-1]] or [x, x, x]
    query, key, value = [part.unflatten(2, (heads, -1)).transpose(1, 2) for part in torch.cat(parts, 2).chunk(3, 2)]
    scores = query @ key.transpose(2, 3) / query.size(3) ** 0.5
    # Finite, so that a step with no key left gives no NaN.
    hidden = max(-1e9, torch.finfo(scores.dtype).min)
    if causal:
        scores = scores.masked_fill(torch.ones_like(scores, dtype=torch.bool).triu(1), hidden)
    if mask is not None:
        scores = scores.masked_fill(mask[:, None, None, :] == 0, hidden)
    joined = (F.dropout(scores.softmax(3), dropout, training) @ value).transpose(1, 2).flatten(2)
    return F.linear(joined, *projections[-1]) if projections else joined


def mask_of(x, padding_value):
    """1 at each step that has a feature other than the padding value."""
    return (x != padding_value).any(2).to(x.dtype if x.is_floating_point() else torch.float32)


def apply_mask(x, mask):
    return x * mask[:, :, None]


def last_step(x, mask):
    """The last real step, or zeros if there is none."""
    last = ((mask != 0) * torch.arange(1, x.size(1) + 1, device=x.device)).argmax(1)
    return (x * mask[:, :, None])[torch.arange(x.size(0), device=x.device), last]


def masked_pool(x, mask, kind, power=2.0, keepdim=False):
    """Pools [batch, channels, time] over the real steps. A row with none gives zeros."""
    mask = mask[:, None, :]
    if kind == "max":
        largest = x.masked_fill(mask == 0, float("-inf")).max(2, keepdim=True).values
        pooled = torch.where((mask != 0).any(2, keepdim=True), largest, 0)
    elif kind == "pnorm":
        pooled = torch.linalg.vector_norm(x * mask, power, dim=2, keepdim=True)
    else:
        count = mask.sum(2, keepdim=True)
        pooled = (x * mask).sum(2, keepdim=True) / (torch.where(count > 0, count, 1) if kind == "average" else 1)
    return pooled if keepdim else pooled.squeeze(2)
'''
