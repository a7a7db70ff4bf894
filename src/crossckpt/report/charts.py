"""Charts as SVG, to stand in a page or in a file of their own."""

import itertools
import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from crossckpt.report.markup import Markup, tag

_WIDTH = 860
_INK, _GRID, _RED = "#3b4351", "#e3e6ea", "#c62f3b"
_COLORS = ("#1f6fc5", "#e07b00", "#2b8a57", "#8250b5")
_MOST_POINTS = 2000
_LONGEST_LABEL = 34
_LEAST_ERROR, _MOST_ERROR = 1e-9, 1e3


@dataclass(frozen=True)
class _Axis:
    """Maps `low` to the pixel `start` and `high` to `end`."""

    low: float
    high: float
    start: float
    end: float
    is_log: bool = False

    def at(self, value: float) -> float:
        low, high, value = (math.log10(each) if self.is_log else each for each in (self.low, self.high, value))
        return self.start + (self.end - self.start) * ((value - low) / (high - low) if high > low else 0.5)

    def ticks(self, least_step: float = 0.0) -> list[float]:
        if self.is_log:
            first, last = math.ceil(math.log10(self.low) - 1e-9), math.floor(math.log10(self.high) + 1e-9)
            return [10.0**power for power in range(first, last + 1, 1 + (last - first) // 12)]
        rough = max((self.high - self.low) / 7, least_step)
        if rough < 1e-300:
            return [self.low]
        unit = 10.0 ** math.floor(math.log10(rough))
        step = next(unit * factor for factor in (1, 2, 5, 10) if unit * factor >= rough)
        return [step * count for count in range(math.ceil(self.low / step), math.floor(self.high / step) + 1)]


def loss_chart(curves: Mapping[str, Sequence[float]], first_iteration: int = 1) -> Markup:
    """Each named curve has a loss a step. Later curves are dashed, so that equal ones all show."""
    finite = [loss for losses in curves.values() for loss in losses if math.isfinite(loss)] or [0.0]
    low, high, steps = min(finite), max(finite), max(map(len, curves.values()), default=0)
    top = 16.0 + 20 * len(curves)
    x = _Axis(first_iteration, first_iteration + max(steps - 1, 0), 76.0, _WIDTH - 30.0)
    y = _Axis(low, high, top + 250, top, is_log=low > 0 and high > 100 * low)
    parts = [_text("iteration", (x.start + x.end) / 2, y.start + 44), _text("loss", x.start - 8, top - 14, "end")]
    for tick in y.ticks():
        parts.append(tag("line", x1=x.start, x2=x.end, y1=y.at(tick), y2=y.at(tick), stroke=_GRID))
        parts.append(_text(f"{tick:.6g}", x.start - 8, y.at(tick) + 4, "end"))
    parts += [_text(f"{tick:,.0f}", x.at(tick), y.start + 24) for tick in x.ticks(least_step=1)]
    for number, ((name, losses), color) in enumerate(zip(curves.items(), itertools.cycle(_COLORS))):
        pen = {"stroke": color, "stroke_width": 2, "stroke_dasharray": "6 5" if number else "none", "fill": "none"}
        points = [(x.at(first_iteration + step), y.at(loss)) for step, loss in _thinned(losses)]
        parts.append(tag("polyline", points=" ".join(f"{left:.1f},{up:.1f}" for left, up in points), **pen))
        parts += [tag("circle", cx=left, cy=up, r=3, fill=color) for left, up in points[-1:]]
        level = 12.0 + 20 * number
        parts.append(tag("line", x1=x.start + 16, x2=x.start + 44, y1=level, y2=level, **pen))
        parts.append(_text(name, x.start + 52, level + 4, "start"))
    return _svg("Loss by iteration", y.start + 54, parts)


def error_chart(title: str, errors: Sequence[tuple[str, float, float]]) -> Markup:
    """A bar for each name, error and tolerance, on a logarithmic axis. An error beyond the axis fills its row."""
    tolerance = min(limit for _, _, limit in errors)
    largest = min(max([1.0, tolerance, *(error for _, error, _ in errors if math.isfinite(error))]), _MOST_ERROR)
    x = _Axis(_LEAST_ERROR, 10.0 ** math.ceil(math.log10(largest)), 260.0, _WIDTH - 80.0, is_log=True)
    bottom, parts = 26.0 + 20 * len(errors), []
    for tick in x.ticks():
        parts.append(tag("line", x1=x.at(tick), x2=x.at(tick), y1=22, y2=bottom, stroke=_GRID))
        parts.append(_text(f"{tick:.0e}", x.at(tick), bottom + 16))
    for row, (name, error, limit) in enumerate(errors):
        end = x.at(min(max(error, _LEAST_ERROR), x.high))
        label = name if len(name) <= _LONGEST_LABEL else "…" + name[1 - _LONGEST_LABEL :]
        level, color = 26.0 + 20 * row, _COLORS[0] if error <= limit else _RED
        parts.append(_text(label, x.start - 8, level + 11, "end"))
        parts.append(
            tag("rect", tag("title", name), x=x.start, y=level, width=end - x.start + 2, height=14, fill=color)
        )
        parts.append(_text(f"{error:.2g}", end + 8, level + 11, "start"))
    limit = x.at(min(max(tolerance, _LEAST_ERROR), x.high))
    parts.append(tag("line", x1=limit, x2=limit, y1=18, y2=bottom, stroke=_INK, stroke_dasharray="4 3"))
    return _svg(title, bottom + 26, [*parts, _text(f"tolerance {tolerance:g}", limit, 12.0)])


def _thinned(losses: Sequence[float]) -> list[tuple[int, float]]:
    """The finite points. A long run keeps the lowest and highest of each stretch, so that no spike is lost."""
    points = [(step, loss) for step, loss in enumerate(losses) if math.isfinite(loss)]
    length = math.ceil(2 * len(points) / _MOST_POINTS) or 1
    stretches = (points[start : start + length] for start in range(0, len(points), length))
    extremes = {pick(stretch, key=lambda point: point[1]) for stretch in stretches for pick in (min, max)}
    return sorted({*extremes, *points[:1], *points[-1:]})


def _text(content: str, x: float, y: float, anchor: str = "middle") -> Markup:
    return tag("text", content, x=x, y=y, text_anchor=anchor, fill=_INK)


def _svg(title: str, height: float, parts: Sequence[Markup]) -> Markup:
    frame = {"viewBox": f"0 0 {_WIDTH} {height:.0f}", "font_family": "system-ui, sans-serif", "font_size": 12}
    paper = tag("rect", width="100%", height="100%", fill="#fff")
    return tag("svg", paper, *parts, xmlns="http://www.w3.org/2000/svg", role="img", aria_label=title, **frame)
