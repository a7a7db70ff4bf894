"""The lines that the manual gives for recording a probe, run in real DL4J and real DJL."""

import json
import re

import numpy as np
import pytest

import crossckpt
from tests.check.runs import run_of, with_layer
from tests.support import FIXTURES, ROOT
from tools import djl_oracle, dl4j_oracle

pytestmark = pytest.mark.java

DL4J_LINES, DJL_LINES = re.findall(r"```java\n(.*?)```", (ROOT / "docs/validation.md").read_text(), re.DOTALL)
DL4J_PROGRAM = """
import java.io.*;
import java.util.*;
import java.util.zip.*;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;

public class Probe {
    public static void main(String[] args) throws Exception {
        MultiLayerNetwork net = MultiLayerNetwork.load(new File(args[0]), false);
        INDArray x = crossckpt.oracle.Npz.read(java.nio.file.Path.of(args[1])).get("x").dup('f');
        LINES
    }
}
"""
DJL_PROGRAM = """
import ai.djl.Model;
import ai.djl.ndarray.*;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.training.ParameterStore;
import java.io.*;

public class Probe {
    static Block build() throws Exception {
        try (Model model = Model.newInstance("m")) {
            model.setBlock(Saved.build());
            model.load(java.nio.file.Paths.get(FOLDER), "m");
            NDArray x = model.getNDManager().randomNormal(new Shape(3, 2, 6, 7));
            LINES
        }
        return Saved.build();
    }
}
"""


def writing_to(lines, path):
    return lines.replace('"probe.npz"', json.dumps(str(path)))


def test_a_probe_recorded_in_dl4j(tmp_path):
    case, probe = FIXTURES / "dl4j/lenet_bn_adam", tmp_path / "probe.npz"
    (tmp_path / "Probe.java").write_text(DL4J_PROGRAM.replace("LINES", writing_to(DL4J_LINES, probe)))
    arguments = map(str, [tmp_path / "Probe.java", case / "model.zip", case / "data.npz"])
    dl4j_oracle._run("java", "-XX:TieredStopAtLevel=1", "-cp", dl4j_oracle.compiled_classpath(), *arguments)
    assert np.array_equal(np.load(probe)["x"], np.load(case / "data.npz")["x"])
    crossckpt.convert(case / "model.zip", tmp_path / "m.pt")
    assert crossckpt.validate(case / "model.zip", tmp_path / "m.pt", expect=probe).ok
    assert not crossckpt.validate(FIXTURES / "dl4j/lenet_bn_sgd/model.zip", expect=probe).ok


def test_a_probe_recorded_in_djl(tmp_path):
    probe = tmp_path / "probe.npz"
    files = crossckpt.save(run_of("cnn"), tmp_path / "m-0002.params").files
    [java] = [path for path in files if path.suffix == ".java"]
    program = DJL_PROGRAM.replace("LINES", writing_to(DJL_LINES, probe)).replace("FOLDER", json.dumps(str(tmp_path)))
    # The oracle compiles one file, so the generated class joins it.
    generated = re.sub(rf"\b{java.stem}\b", "Saved", java.read_text()).replace("public final class", "final class")
    imports = re.findall(r"^import .*\n", generated, re.MULTILINE)
    body = re.sub(r"^import .*\n", "", generated, flags=re.MULTILINE)
    (tmp_path / "Probe.java").write_text("".join(imports) + program + body)
    djl_oracle.run([djl_oracle.Job(tmp_path / "Probe.java")])
    assert crossckpt.validate(tmp_path / "m-0002.params", expect=probe).ok
    assert not crossckpt.validate(with_layer(run_of("cnn"), "act2", kind="relu"), expect=probe).ok
