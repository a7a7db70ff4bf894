package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.FEATURES;
import static crossckpt.oracle.cases.Parts.REGRESSION;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.activation;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.graph;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.ComputationGraphConfiguration.GraphBuilder;
import org.deeplearning4j.nn.conf.graph.ElementWiseVertex;
import org.deeplearning4j.nn.conf.graph.MergeVertex;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.deeplearning4j.nn.conf.layers.LossLayer;
import org.deeplearning4j.nn.conf.layers.misc.FrozenLayer;
import org.deeplearning4j.nn.conf.layers.misc.FrozenLayerWithBackprop;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.lossfunctions.impl.LossMSE;

/** Values that are read twice. In some of these DL4J works in place, and the second reading sees another value. */
final class OverwriteCases {
    /** Drops everything, so that the mask is the same with any random generator. */
    private static final double KEEP_NOTHING = 1e-7;

    private OverwriteCases() {}

    static List<Case> all() {
        return List.of(
                new Case("shared_activation", VECTORS, () -> skipping(activation(Activation.RELU), "first")),
                new Case("shared_activation_frozen", VECTORS,
                        () -> skipping(new FrozenLayer(activation(Activation.RELU)), "first")),
                new Case("shared_activation_input", VECTORS, () -> skipping(activation(Activation.RELU), "in")),
                new Case("shared_dropout", VECTORS, () -> joined(start()
                        .addLayer("plain", dense(4).build(), "first")
                        .addLayer("dropping", dense(4).dropOut(KEEP_NOTHING).build(), "first"), "plain", "dropping")),
                new Case("shared_merge", VECTORS, () -> graph(start()
                        .addVertex("merge", new MergeVertex(), "in", "first", "in")
                        .addLayer("out", classifier().build(), "merge").setOutputs("out"))),
                new Case("frozen_backprop_tanh", VECTORS, () -> stack(sgd(), VECTOR, linear(4),
                        new FrozenLayerWithBackprop(activation(Activation.TANH)), classifier().build())),
                new Case("frozen_backprop_dropout", VECTORS, () -> stack(sgd(), VECTOR, linear(4),
                        new FrozenLayerWithBackprop(dense(6).dropOut(KEEP_NOTHING).build()), classifier().build())),
                new Case("loss_layer_tanh", REGRESSION, () -> stack(sgd(), VECTOR, linear(CLASSES),
                        new LossLayer.Builder(new LossMSE()).activation(Activation.TANH).build())));
    }

    private static Layer linear(int width) {
        return dense(width).activation(Activation.IDENTITY).build();
    }

    private static GraphBuilder start() {
        return sgd().graphBuilder().addInputs("in").setInputTypes(VECTOR).addLayer("first", linear(FEATURES), "in");
    }

    /** A pre-activation residual block on `source`. */
    private static Model skipping(Layer function, String source) {
        return joined(start().addLayer("function", function, source)
                .addLayer("branch", dense(FEATURES).build(), "function"), "first", source, "branch");
    }

    private static Model joined(GraphBuilder vertices, String... terms) {
        return graph(vertices.addVertex("sum", new ElementWiseVertex(ElementWiseVertex.Op.Add), terms)
                .addLayer("out", classifier().build(), "sum").setOutputs("out"));
    }
}
