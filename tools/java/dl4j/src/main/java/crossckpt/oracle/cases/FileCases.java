package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CHANNELS;
import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.FEATURES;
import static crossckpt.oracle.cases.Parts.HEIGHT;
import static crossckpt.oracle.cases.Parts.IMAGE;
import static crossckpt.oracle.cases.Parts.SEQUENCE;
import static crossckpt.oracle.cases.Parts.STEPS;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.WIDTH;
import static crossckpt.oracle.cases.Parts.adam;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.eachStep;
import static crossckpt.oracle.cases.Parts.mlp;
import static crossckpt.oracle.cases.Parts.nesterovs;
import static crossckpt.oracle.cases.Parts.output;
import static crossckpt.oracle.cases.Parts.rnn;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import org.deeplearning4j.nn.conf.layers.DropoutLayer;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.api.buffer.DataType;
import org.nd4j.linalg.dataset.api.preprocessor.ImagePreProcessingScaler;
import org.nd4j.linalg.dataset.api.preprocessor.MultiNormalizerMinMaxScaler;
import org.nd4j.linalg.dataset.api.preprocessor.MultiNormalizerStandardize;
import org.nd4j.linalg.dataset.api.preprocessor.NormalizerMinMaxScaler;
import org.nd4j.linalg.dataset.api.preprocessor.NormalizerStandardize;
import org.nd4j.linalg.lossfunctions.impl.LossMSE;

/** Zips with more or less in them than usual, and networks whose training cannot be replayed. */
final class FileCases {
    private static final Data OFF_CENTRE = Data.of(Data.scaled(4, 10, FEATURES), Data.oneHot(CLASSES));
    private static final Data OFF_CENTRE_TARGETS = Data.of(Data.scaled(4, 10, FEATURES), Data.scaled(8, -20, CLASSES));
    private static final Data PIXELS = Data.of(Data.integers(256, CHANNELS, HEIGHT, WIDTH), Data.oneHot(CLASSES));

    private FileCases() {}

    static List<Case> all() {
        NormalizerStandardize withLabels = new NormalizerStandardize();
        withLabels.fitLabel(true);
        MultiNormalizerMinMaxScaler multiWithLabels = new MultiNormalizerMinMaxScaler(0, 1);
        multiWithLabels.fitLabel(true);
        return List.of(
                new Case("no_updater", VECTORS, () -> mlp(adam())).withoutUpdater(),
                new Case("double", VECTORS, () -> mlp(adam().dataType(DataType.DOUBLE))),
                new Case("normalizer_standardize", OFF_CENTRE, () -> mlp(adam()))
                        .normalizer(new NormalizerStandardize()),
                new Case("normalizer_standardize_labels", OFF_CENTRE_TARGETS, () -> stack(adam(), VECTOR,
                        dense(6).build(), output(new LossMSE(), Activation.IDENTITY).build())).normalizer(withLabels),
                new Case("normalizer_minmax", OFF_CENTRE, () -> mlp(adam()))
                        .normalizer(new NormalizerMinMaxScaler(-1, 2)),
                new Case("normalizer_image", PIXELS,
                        () -> stack(adam(), IMAGE, conv(3).stride(2, 2).build(), classifier().build()))
                        .normalizer(new ImagePreProcessingScaler(-1, 1)),
                new Case("dropout", VECTORS, () -> stack(adam(), VECTOR, dense(6).build(),
                        dense(4).dropOut(0.8).build(), new DropoutLayer.Builder(0.6).build(), classifier().build()))
                        .keep(Case.Keep.OUTPUT),
                new Case("half", VECTORS, () -> mlp(nesterovs().dataType(DataType.HALF))),
                new Case("normalizer_sequences", Data.of(Data.scaled(4, 10, FEATURES, STEPS), Data.normal(CLASSES, STEPS)),
                        () -> stack(sgd(), SEQUENCE, rnn(4).build(), eachStep().build()))
                        .normalizer(new NormalizerStandardize()),
                new Case("normalizer_multi_standardize", GraphCases.TWO_BY_TWO, GraphCases::twoByTwo)
                        .normalizer(new MultiNormalizerStandardize()),
                new Case("normalizer_multi_minmax", GraphCases.TWO_BY_TWO, GraphCases::twoByTwo)
                        .normalizer(multiWithLabels));
    }
}
