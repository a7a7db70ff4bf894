package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.CLASS_WEIGHTS;
import static crossckpt.oracle.cases.Parts.FEATURES;
import static crossckpt.oracle.cases.Parts.LABELLED_SEQUENCES;
import static crossckpt.oracle.cases.Parts.SEQUENCE;
import static crossckpt.oracle.cases.Parts.SEQUENCES;
import static crossckpt.oracle.cases.Parts.STEPS;
import static crossckpt.oracle.cases.Parts.adam;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.eachStep;
import static crossckpt.oracle.cases.Parts.followedBy;
import static crossckpt.oracle.cases.Parts.graph;
import static crossckpt.oracle.cases.Parts.nesterovs;
import static crossckpt.oracle.cases.Parts.rnn;
import static crossckpt.oracle.cases.Parts.sequenceCase;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import java.util.stream.Stream;
import org.deeplearning4j.nn.conf.BackpropType;
import org.deeplearning4j.nn.conf.GradientNormalization;
import org.deeplearning4j.nn.conf.RNNFormat;
import org.deeplearning4j.nn.conf.graph.rnn.LastTimeStepVertex;
import org.deeplearning4j.nn.conf.inputs.InputType;
import org.deeplearning4j.nn.conf.layers.EmbeddingSequenceLayer;
import org.deeplearning4j.nn.conf.layers.GlobalPoolingLayer;
import org.deeplearning4j.nn.conf.layers.GravesBidirectionalLSTM;
import org.deeplearning4j.nn.conf.layers.GravesLSTM;
import org.deeplearning4j.nn.conf.layers.LSTM;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.deeplearning4j.nn.conf.layers.PoolingType;
import org.deeplearning4j.nn.conf.layers.RnnLossLayer;
import org.deeplearning4j.nn.conf.layers.RnnOutputLayer;
import org.deeplearning4j.nn.conf.layers.SelfAttentionLayer;
import org.deeplearning4j.nn.conf.layers.misc.FrozenLayer;
import org.deeplearning4j.nn.conf.layers.recurrent.Bidirectional;
import org.deeplearning4j.nn.conf.layers.recurrent.LastTimeStep;
import org.deeplearning4j.nn.conf.layers.recurrent.TimeDistributed;
import org.deeplearning4j.nn.conf.layers.util.MaskZeroLayer;
import org.deeplearning4j.nn.weights.WeightInit;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.learning.config.Sgd;
import org.nd4j.linalg.lossfunctions.impl.LossMCXENT;

/** Recurrent layers and their wrappers. Each sits behind another layer, so that the gradient of its input counts. */
final class RecurrentCases {
    private static final Data PADDED = Data.of(Data.padded(FEATURES, STEPS), Data.oneHot(CLASSES));
    private static final Data PADDED_SEQUENCES = Data.of(Data.padded(FEATURES, STEPS), Data.normal(CLASSES, STEPS));

    private RecurrentCases() {}

    static List<Case> all() {
        return Stream.of(cells(), directions(), wrappers(), masks(), truncated(), attention())
                .flatMap(List::stream).toList();
    }

    private static List<Case> cells() {
        return List.of(
                new Case("lstm", SEQUENCES, () -> stack(adam().l2(0.05), SEQUENCE, lstm(6).build(), lstm(4).build(),
                        eachStep().build())),
                sequenceCase("lstm_activations",
                        lstm(4).activation(Activation.SOFTSIGN).gateActivationFunction(Activation.HARDSIGMOID).build()),
                new Case("lstm_peepholes", SEQUENCES, () -> stack(nesterovs().l2(0.05)
                        .gradientNormalization(GradientNormalization.ClipL2PerParamType)
                        .gradientNormalizationThreshold(0.3),
                        SEQUENCE, rnn(6).build(), graves(4).build(), eachStep().build())),
                sequenceCase("lstm_peepholes_plain", graves(4).build()),
                sequenceCase("simple_rnn", rnn(4).activation(Activation.RELU).build(),
                        rnn(2).activation(Activation.SOFTSIGN).build()),
                new Case("lstm_nwc", Data.of(Data.normal(STEPS, FEATURES), Data.normal(STEPS, CLASSES)),
                        () -> stack(sgd(), InputType.recurrent(FEATURES, STEPS, RNNFormat.NWC),
                                lstm(6).dataFormat(RNNFormat.NWC).build(),
                                new Bidirectional(rnn(2).dataFormat(RNNFormat.NWC).build()),
                                eachStep().dataFormat(RNNFormat.NWC).build())),
                new Case("rnn_output_softmax", Data.of(Data.normal(FEATURES, STEPS), Data.oneHot(CLASSES, STEPS)),
                        () -> stack(sgd(), SEQUENCE, lstm(4).build(),
                                new RnnOutputLayer.Builder(new LossMCXENT(CLASS_WEIGHTS))
                                        .activation(Activation.SOFTMAX).nOut(CLASSES).build())),
                new Case("rnn_loss_layer", Data.of(Data.normal(FEATURES, STEPS), Data.oneHot(CLASSES, STEPS)),
                        () -> stack(sgd(), SEQUENCE, lstm(CLASSES).build(),
                                new RnnLossLayer.Builder(new LossMCXENT()).activation(Activation.SOFTMAX).build())));
    }

    private static List<Case> directions() {
        return List.of(
                new Case("bidirectional_concat", SEQUENCES, () -> stack(adam().l2(0.05), SEQUENCE, rnn(6).build(),
                        new Bidirectional(lstm(4).build()), eachStep().build())),
                sequenceCase("bidirectional_add", new Bidirectional(Bidirectional.Mode.ADD, graves(4).build())),
                sequenceCase("bidirectional_mul", new Bidirectional(Bidirectional.Mode.MUL, rnn(4).build())),
                sequenceCase("bidirectional_average", new Bidirectional(Bidirectional.Mode.AVERAGE, lstm(4).build())),
                sequenceCase("bidirectional_graves", new GravesBidirectionalLSTM.Builder().nOut(4).build()));
    }

    private static List<Case> wrappers() {
        return List.of(
                labelled("last_step", LABELLED_SEQUENCES, new LastTimeStep(lstm(4).build())).steps(5, 10),
                new Case("last_step_adam", LABELLED_SEQUENCES, () -> stack(adam(), SEQUENCE,
                        new LastTimeStep(lstm(4).build()), classifier().build())).steps(5, 10),
                labelled("last_step_bidirectional", LABELLED_SEQUENCES,
                        new LastTimeStep(new Bidirectional(lstm(4).build()))),
                labelled("bidirectional_last_step", LABELLED_SEQUENCES,
                        new Bidirectional(new LastTimeStep(lstm(4).nIn(FEATURES).weightInit(WeightInit.XAVIER)
                                .activation(Activation.TANH).updater(new Sgd(0.05)).build())))
                        .steps(0, 1).withoutUpdater().keep(Case.Keep.OUTPUT),
                new Case("last_step_vertex", LABELLED_SEQUENCES, () -> graph(sgd().graphBuilder()
                        .addInputs("in").setInputTypes(SEQUENCE).addLayer("lstm", lstm(4).build(), "in")
                        .addVertex("last", new LastTimeStepVertex("in"), "lstm")
                        .addLayer("out", classifier().build(), "last").setOutputs("out"))),
                labelled("sequence_pool", LABELLED_SEQUENCES, lstm(4).build(),
                        new GlobalPoolingLayer.Builder(PoolingType.MAX).build()),
                new Case("mask_zero", PADDED_SEQUENCES, () -> stack(sgd(), SEQUENCE,
                        new MaskZeroLayer(lstm(4).nIn(FEATURES).build(), 0), eachStep().build())),
                new Case("mask_zero_simple_rnn", PADDED_SEQUENCES, () -> stack(sgd(), SEQUENCE,
                        new MaskZeroLayer(rnn(4).nIn(FEATURES).build(), 0), eachStep().build())),
                labelled("mask_zero_last_step", PADDED,
                        new LastTimeStep(new MaskZeroLayer(lstm(4).nIn(FEATURES).build(), 0))),
                new Case("mask_zero_bidirectional", PADDED_SEQUENCES, () -> stack(sgd(), SEQUENCE,
                        new MaskZeroLayer(new Bidirectional(lstm(4).nIn(FEATURES).build()), 0), eachStep().build())),
                sequenceCase("time_distributed", new TimeDistributed(dense(4).activation(Activation.SOFTMAX).build())),
                sequenceCase("dense_on_sequences", dense(4).build(), lstm(2).build()),
                new Case("frozen_lstm", SEQUENCES, () -> stack(adam(), SEQUENCE, new FrozenLayer(lstm(6).build()),
                        lstm(4).build(), eachStep().build())));
    }

    /** Masks that come with the data. */
    private static List<Case> masks() {
        Data labelled = LABELLED_SEQUENCES.masked(STEPS, "x_mask");
        return List.of(
                new Case("masked_each_step", SEQUENCES.masked(STEPS, "x_mask", "y_mask"), () -> stack(sgd(), SEQUENCE,
                        graves(4).build(), new Bidirectional(lstm(2).build()), eachStep().build())),
                labelled("masked_last_step", labelled, rnn(6).build(), new LastTimeStep(lstm(4).build())),
                new Case("masked_inputs_only", SEQUENCES.masked(STEPS, "x_mask"), () -> stack(sgd(), SEQUENCE,
                        dense(6).build(), new Bidirectional(lstm(2).build()), eachStep().build())),
                new Case("masked_words", Data.of(Data.integers(9, STEPS), Data.oneHot(CLASSES)).masked(STEPS, "x_mask"),
                        () -> stack(sgd().list(new EmbeddingSequenceLayer.Builder().nIn(9).nOut(4).build(),
                                new Bidirectional(lstm(3).nIn(4).build()),
                                new GlobalPoolingLayer.Builder(PoolingType.MAX).build(), classifier().nIn(6).build()))),
                labelled("masked_graves_bidirectional", labelled, new GravesBidirectionalLSTM.Builder().nOut(4).build(),
                        new GlobalPoolingLayer.Builder(PoolingType.AVG).build()),
                labelled("masked_attention_pool", labelled,
                        new SelfAttentionLayer.Builder().nOut(4).nHeads(2).projectInput(true).build(),
                        new GlobalPoolingLayer.Builder(PoolingType.AVG).build()));
    }

    /** Seven steps make segments of 3, 3 and 1. */
    private static List<Case> truncated() {
        return List.of(
                new Case("truncated", SEQUENCES, () -> stack(adam().list(lstm(6).build(), rnn(4).build(),
                        eachStep().build()).setInputType(SEQUENCE).backpropType(BackpropType.TruncatedBPTT)
                        .tBPTTLength(3))).steps(2, 4),
                new Case("truncated_wrapped", PADDED_SEQUENCES, () -> stack(sgd().list(
                        new MaskZeroLayer(lstm(4).nIn(FEATURES).build(), 0), eachStep().build())
                        .setInputType(SEQUENCE).backpropType(BackpropType.TruncatedBPTT).tBPTTLength(3))).steps(2, 4),
                new Case("truncated_graph", SEQUENCES, () -> graph(nesterovs().graphBuilder().addInputs("in")
                        .setInputTypes(SEQUENCE).addLayer("lstm", graves(4).build(), "in")
                        .addLayer("out", eachStep().build(), "lstm").setOutputs("out")
                        .backpropType(BackpropType.TruncatedBPTT).tBPTTLength(3))).steps(2, 4));
    }

    private static List<Case> attention() {
        return List.of(
                new Case("attention", SEQUENCES, () -> stack(nesterovs().l2(0.05), SEQUENCE,
                        new SelfAttentionLayer.Builder().nOut(4).nHeads(2).headSize(3).projectInput(true).build(),
                        eachStep().build())),
                sequenceCase("attention_behind_rnn",
                        new SelfAttentionLayer.Builder().nOut(4).nHeads(2).projectInput(true).build()),
                sequenceCase("attention_unprojected",
                        new SelfAttentionLayer.Builder().nIn(6).nOut(6).nHeads(1).projectInput(false).build()));
    }

    private static Case labelled(String name, Data data, Layer... layers) {
        return new Case(name, data, () -> stack(sgd(), SEQUENCE, followedBy(layers, classifier().build())));
    }

    private static LSTM.Builder lstm(int width) {
        return new LSTM.Builder().nOut(width);
    }

    private static GravesLSTM.Builder graves(int width) {
        return new GravesLSTM.Builder().nOut(width);
    }
}
