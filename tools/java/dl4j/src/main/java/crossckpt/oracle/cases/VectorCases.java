package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CHANNELS;
import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.FEATURES;
import static crossckpt.oracle.cases.Parts.IMAGES;
import static crossckpt.oracle.cases.Parts.SEQUENCE;
import static crossckpt.oracle.cases.Parts.SEQUENCES;
import static crossckpt.oracle.cases.Parts.STEPS;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.adam;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.eachStep;
import static crossckpt.oracle.cases.Parts.graph;
import static crossckpt.oracle.cases.Parts.nesterovs;
import static crossckpt.oracle.cases.Parts.rnn;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.ComputationGraphConfiguration.GraphBuilder;
import org.deeplearning4j.nn.conf.graph.ElementWiseVertex;
import org.deeplearning4j.nn.conf.graph.GraphVertex;
import org.deeplearning4j.nn.conf.graph.L2NormalizeVertex;
import org.deeplearning4j.nn.conf.graph.MergeVertex;
import org.deeplearning4j.nn.conf.graph.PreprocessorVertex;
import org.deeplearning4j.nn.conf.graph.ReshapeVertex;
import org.deeplearning4j.nn.conf.graph.ScaleVertex;
import org.deeplearning4j.nn.conf.graph.ShiftVertex;
import org.deeplearning4j.nn.conf.graph.SubsetVertex;
import org.deeplearning4j.nn.conf.layers.BatchNormalization;
import org.deeplearning4j.nn.conf.layers.EmbeddingLayer;
import org.deeplearning4j.nn.conf.layers.EmbeddingSequenceLayer;
import org.deeplearning4j.nn.conf.layers.PReLULayer;
import org.deeplearning4j.nn.conf.preprocessor.CnnToFeedForwardPreProcessor;
import org.deeplearning4j.nn.conf.preprocessor.FeedForwardToRnnPreProcessor;
import org.deeplearning4j.nn.conf.preprocessor.RnnToFeedForwardPreProcessor;
import org.deeplearning4j.preprocessors.PermutePreprocessor;
import org.deeplearning4j.preprocessors.ReshapePreprocessor;
import org.nd4j.linalg.activations.Activation;

/** Embeddings, and the layers and vertices that work on vectors. */
final class VectorCases {
    private static final int WORDS = 9;

    private VectorCases() {}

    static List<Case> all() {
        Data word = Data.of(Data.integers(WORDS, 1), Data.oneHot(CLASSES));
        Data words = Data.of(Data.integers(WORDS, STEPS), Data.normal(CLASSES, STEPS));
        return List.of(
                new Case("embedding", word, () -> stack(adam().l2(0.05).list(
                        new EmbeddingLayer.Builder().nIn(WORDS).nOut(4).activation(Activation.IDENTITY).build(),
                        classifier().nIn(4).build()))),
                new Case("embedding_bias", word, () -> stack(nesterovs().list(
                        new EmbeddingLayer.Builder().nIn(WORDS).nOut(4).hasBias(true).activation(Activation.TANH)
                                .build(), classifier().nIn(4).build()))),
                new Case("embedding_sequence", words, () -> stack(nesterovs().list(
                        new EmbeddingSequenceLayer.Builder().nIn(WORDS).nOut(4).activation(Activation.IDENTITY).build(),
                        rnn(6).nIn(4).build(), eachStep().nIn(6).build()))),
                new Case("embedding_sequence_bias", words, () -> stack(sgd().list(
                        new EmbeddingSequenceLayer.Builder().nIn(WORDS).nOut(4).hasBias(true)
                                .activation(Activation.TANH).build(), eachStep().nIn(4).build()))),
                new Case("embedding_each_step", Data.of(Data.integers(WORDS, 1, STEPS), Data.normal(CLASSES, STEPS)),
                        () -> stack(sgd().list(new EmbeddingLayer.Builder().nIn(WORDS).nOut(4).build(),
                                eachStep().nIn(4).build()).inputPreProcessor(0, new RnnToFeedForwardPreProcessor())
                                .inputPreProcessor(1, new FeedForwardToRnnPreProcessor()))),
                new Case("vertex_reshape", VECTORS, () -> graph(sgd().graphBuilder().addInputs("in")
                        .addLayer("wide", dense(6).nIn(FEATURES).build(), "in")
                        .addVertex("steps", new ReshapeVertex(-1, 2, 3), "wide")
                        .addLayer("rnn", rnn(4).nIn(2).build(), "steps")
                        .addVertex("flat", new ReshapeVertex(-1, 12), "rnn")
                        .addLayer("out", classifier().nIn(12).build(), "flat").setOutputs("out"))),
                new Case("prelu", VECTORS, () -> stack(adam().l2(0.05), VECTOR,
                        dense(6).activation(Activation.IDENTITY).build(),
                        new PReLULayer.Builder().inputShape(6).build(), classifier().build())),
                new Case("dense_layer_norm", VECTORS, () -> stack(nesterovs().l2(0.05).l2Bias(0.01), VECTOR,
                        dense(6).hasLayerNorm(true).build(), dense(4).hasLayerNorm(true).hasBias(false).build(),
                        classifier().build())),
                new Case("vertex_subset_scale_shift", VECTORS, () -> through(new SubsetVertex(1, 4),
                        new ScaleVertex(-1.5), new ShiftVertex(0.25))),
                new Case("vertex_l2_normalize", VECTORS, () -> through(new L2NormalizeVertex())),
                new Case("vertex_on_images", IMAGES, () -> graph(sgd().graphBuilder().addInputs("in")
                        .addLayer("conv", conv(5).nIn(CHANNELS).stride(2, 2).build(), "in")
                        .addVertex("subset", new SubsetVertex(1, 4), "conv")
                        .addVertex("unit", new L2NormalizeVertex(), "subset")
                        .addLayer("out", classifier().nIn(24).build(), new CnnToFeedForwardPreProcessor(3, 2, 4), "unit")
                        .setOutputs("out"))),
                new Case("preprocessor_permute_reshape", SEQUENCES, () -> graph(sgd().graphBuilder().addInputs("in")
                        .addLayer("a", rnn(6).nIn(FEATURES).build(), "in")
                        .addVertex("swap", new PreprocessorVertex(new PermutePreprocessor(0, 2, 1)), "a")
                        .addVertex("fold", new PreprocessorVertex(new ReshapePreprocessor(new long[] {STEPS, 6},
                                new long[] {6, STEPS}, false, null)), "swap")
                        .addLayer("out", eachStep().nIn(6).build(), "fold").setOutputs("out"))),
                new Case("batchnorm_on_sequences", SEQUENCES, () -> stack(sgd().list(
                        rnn(6).nIn(FEATURES).build(), new BatchNormalization.Builder().nIn(6).nOut(6).build(),
                        eachStep().nIn(6).build()).inputPreProcessor(1, new RnnToFeedForwardPreProcessor())
                        .inputPreProcessor(2, new FeedForwardToRnnPreProcessor()))),
                new Case("vertex_on_sequences", SEQUENCES, () -> graph(sgd().graphBuilder().addInputs("in")
                        .setInputTypes(SEQUENCE).addLayer("a", rnn(6).build(), "in")
                        .addVertex("subset", new SubsetVertex(2, 5), "a").addLayer("b", rnn(4).build(), "subset")
                        .addVertex("sum", new ElementWiseVertex(ElementWiseVertex.Op.Add), "subset", "b")
                        .addVertex("merge", new MergeVertex(), "sum", "in")
                        .addLayer("out", eachStep().build(), "merge").setOutputs("out"))));
    }

    private static Model through(GraphVertex... vertices) {
        GraphBuilder builder = sgd().graphBuilder().addInputs("in").setInputTypes(VECTOR)
                .addLayer("v0", dense(6).build(), "in");
        for (int i = 0; i < vertices.length; i++) {
            builder.addVertex("v" + (i + 1), vertices[i], "v" + i);
        }
        return graph(builder.addLayer("out", classifier().build(), "v" + vertices.length).setOutputs("out"));
    }
}
