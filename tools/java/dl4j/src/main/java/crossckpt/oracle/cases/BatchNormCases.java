package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.activation;
import static crossckpt.oracle.cases.Parts.adam;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.imageCase;
import static crossckpt.oracle.cases.Parts.nesterovs;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import org.deeplearning4j.nn.conf.GradientNormalization;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.layers.BatchNormalization;
import org.nd4j.linalg.activations.Activation;

/** Batch normalization on vectors and on images. A large epsilon shows where it is added. */
final class BatchNormCases {
    private BatchNormCases() {}

    static List<Case> all() {
        return List.of(
                onVectors("dense_logstd", unusual().useLogStd(true), sgd()),
                onVectors("dense_var", unusual().useLogStd(false), sgd()),
                onImages("conv_logstd", unusual().useLogStd(true)),
                onImages("conv_var", unusual().useLogStd(false)),
                onVectors("dense_locked", unusual().lockGammaBeta(true), adam()),
                onImages("conv_locked", unusual().lockGammaBeta(true).gamma(1.5).beta(0.25)),
                onVectors("l2", new BatchNormalization.Builder(), nesterovs().l2(0.05).l2Bias(0.1)),
                // The step of the running statistics travels as a gradient, so it is clipped like one.
                onVectors("clipped", unusual(), sgd()
                        .gradientNormalization(GradientNormalization.ClipL2PerLayer)
                        .gradientNormalizationThreshold(0.2)));
    }

    private static BatchNormalization.Builder unusual() {
        return new BatchNormalization.Builder().decay(0.7).eps(0.05);
    }

    private static Case onVectors(
            String name, BatchNormalization.Builder norm, NeuralNetConfiguration.Builder settings) {
        return new Case("batchnorm_" + name, VECTORS, () -> stack(settings, VECTOR,
                dense(4).hasBias(false).activation(Activation.IDENTITY).build(), norm.build(),
                activation(Activation.TANH), classifier().build())).batchSize(6);
    }

    private static Case onImages(String name, BatchNormalization.Builder norm) {
        return imageCase("batchnorm_" + name,
                conv(5).stride(2, 3).hasBias(false).activation(Activation.IDENTITY).build(), norm.build(),
                activation(Activation.TANH));
    }
}
