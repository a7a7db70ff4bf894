package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.IMAGE;
import static crossckpt.oracle.cases.Parts.IMAGES;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.imageCase;
import static crossckpt.oracle.cases.Parts.settings;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import org.deeplearning4j.nn.conf.ConvolutionMode;
import org.deeplearning4j.nn.conf.layers.GlobalPoolingLayer;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.deeplearning4j.nn.conf.layers.PoolingType;
import org.deeplearning4j.nn.conf.layers.SubsamplingLayer;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.learning.config.Sgd;

/** Pooling, always behind a convolution, which its gradient then trains. */
final class PoolingCases {
    private PoolingCases() {}

    static List<Case> all() {
        ConvolutionMode same = ConvolutionMode.Same;
        return List.of(
                pooled("pool_max_padding", window(PoolingType.MAX).padding(1, 1).build()),
                pooled("pool_max_same", window(PoolingType.MAX).convolutionMode(same).build()),
                pooled("pool_avg_padding", average(window(PoolingType.AVG).padding(1, 1), false)),
                pooled("pool_avg_padding_counted", average(window(PoolingType.AVG).padding(1, 1), true)),
                pooled("pool_avg_same", average(window(PoolingType.AVG).convolutionMode(same), false)),
                pooled("pool_avg_same_counted", average(window(PoolingType.AVG).convolutionMode(same), true)),
                imageCase("pool_max_relu", conv(3).activation(Activation.RELU).biasInit(-0.5).build(),
                        window(PoolingType.MAX).build()),
                pooled("global_pool_max", new GlobalPoolingLayer.Builder(PoolingType.MAX).build()),
                pooled("global_pool_avg", new GlobalPoolingLayer.Builder(PoolingType.AVG).build()),
                new Case("global_pool_sum", IMAGES, () -> stack(settings(new Sgd(0.002)), IMAGE, conv(4).build(),
                        new GlobalPoolingLayer.Builder(PoolingType.SUM).build(), classifier().build())),
                pooled("global_pool_keep_dimensions",
                        new GlobalPoolingLayer.Builder(PoolingType.AVG).collapseDimensions(false).build()));
    }

    private static Case pooled(String name, Layer pooling) {
        return imageCase(name, conv(4).build(), pooling);
    }

    private static SubsamplingLayer.Builder window(PoolingType type) {
        return new SubsamplingLayer.Builder(type).kernelSize(3, 4).stride(2, 2);
    }

    private static Layer average(SubsamplingLayer.Builder window, boolean countPadding) {
        SubsamplingLayer layer = window.build();
        layer.setAvgPoolIncludePadInDivisor(countPadding);
        return layer;
    }
}
