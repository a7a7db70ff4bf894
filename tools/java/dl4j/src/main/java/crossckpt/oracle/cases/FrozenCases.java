package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.SEED;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.adam;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.graph;
import static crossckpt.oracle.cases.Parts.mlp;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.graph.MergeVertex;
import org.deeplearning4j.nn.conf.layers.BatchNormalization;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.deeplearning4j.nn.conf.layers.misc.FrozenLayer;
import org.deeplearning4j.nn.conf.layers.misc.FrozenLayerWithBackprop;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.nn.transferlearning.FineTuneConfiguration;
import org.deeplearning4j.nn.transferlearning.TransferLearning;

/** The two frozen wrappers: which parameters still move, count in the score and own updater state. */
final class FrozenCases {
    private FrozenCases() {}

    static List<Case> all() {
        return List.of(
                new Case("frozen_first", VECTORS, () -> stack(adam().l2(0.05), VECTOR,
                        new FrozenLayer(dense(6).build()), dense(4).build(), classifier().build())),
                new Case("frozen_middle", VECTORS, () -> between(adam(), new FrozenLayer(dense(4).build()))),
                // The layer in front gets no gradient, but its updater still runs: on the penalty, plus its own last
                // update, which is left in the gradient buffer and is not saved.
                new Case("frozen_middle_l2", VECTORS,
                        () -> between(adam().l2(0.05), new FrozenLayer(dense(4).build()))).losesStateOnSaving(),
                new Case("frozen_batchnorm", VECTORS, () -> stack(adam(), VECTOR,
                        new FrozenLayer(dense(6).hasBias(false).build()),
                        new FrozenLayer(new BatchNormalization.Builder().build()),
                        dense(4).build(), classifier().build())),
                new Case("frozen_graph", VECTORS, FrozenCases::frozenBranch),
                new Case("frozen_transfer", VECTORS,
                        () -> new TransferLearning.Builder((MultiLayerNetwork) mlp(adam().l2(0.05)))
                                .fineTuneConfiguration(new FineTuneConfiguration.Builder().seed(SEED).build())
                                .setFeatureExtractor(0).build()),
                new Case("frozen_transfer_graph", VECTORS, FrozenCases::transferredGraph),
                new Case("frozen_backprop", VECTORS,
                        () -> between(adam(), new FrozenLayerWithBackprop(dense(4).build()))),
                new Case("frozen_backprop_l2", VECTORS,
                        () -> between(adam().l2(0.05), new FrozenLayerWithBackprop(dense(4).build()))));
    }

    private static Model between(NeuralNetConfiguration.Builder settings, Layer middle) {
        return stack(settings, VECTOR, dense(6).build(), middle, classifier().build());
    }

    /** "shared" feeds a frozen branch and a live one; only the live one sends a gradient back. */
    private static Model frozenBranch() {
        return graph(adam().l2(0.05).graphBuilder().addInputs("in").setInputTypes(VECTOR)
                .addLayer("shared", dense(6).build(), "in")
                .addLayer("frozen", new FrozenLayer(dense(4).build()), "shared")
                .addLayer("live", dense(3).build(), "shared")
                .addLayer("out", classifier().build(), "frozen", "live")
                .setOutputs("out"));
    }

    /** TransferLearning also wraps the vertices that are not layers, in FrozenVertex. */
    private static Model transferredGraph() {
        ComputationGraph base = graph(adam().l2(0.05).graphBuilder().addInputs("in").setInputTypes(VECTOR)
                .addLayer("a", dense(4).build(), "in")
                .addLayer("b", dense(2).build(), "in")
                .addVertex("merge", new MergeVertex(), "a", "b")
                .addLayer("features", dense(7).build(), "merge")
                .addLayer("out", classifier().build(), "features")
                .setOutputs("out"));
        return new TransferLearning.GraphBuilder(base)
                .fineTuneConfiguration(new FineTuneConfiguration.Builder().seed(SEED).build())
                .setFeatureExtractor("features").build();
    }
}
