package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.imageCase;

import java.util.List;
import org.deeplearning4j.nn.conf.ConvolutionMode;
import org.deeplearning4j.nn.conf.layers.DepthwiseConvolution2D;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.deeplearning4j.nn.conf.layers.SeparableConvolution2D;
import org.deeplearning4j.nn.conf.layers.ZeroPaddingLayer;
import org.nd4j.linalg.learning.config.Adam;

/** Convolutions. Most sit behind another layer, so that the gradient of their input counts too. */
final class ConvolutionCases {
    private ConvolutionCases() {}

    static List<Case> all() {
        return List.of(
                imageCase("conv_plain", conv(3).build()),
                imageCase("conv_same", stem(),
                        conv(2).kernelSize(2, 4).stride(2, 2).convolutionMode(ConvolutionMode.Same).build(),
                        conv(4).kernelSize(4, 2).convolutionMode(ConvolutionMode.Same).build()),
                imageCase("conv_truncate_padding", stem(), conv(2).stride(2, 3).padding(2, 1).build()),
                imageCase("conv_dilation", stem(), conv(2).dilation(2, 3).build()),
                imageCase("conv_dilation_same", stem(),
                        conv(2).dilation(2, 3).stride(1, 1).convolutionMode(ConvolutionMode.Same).build()),
                imageCase("conv_no_bias", stem(), conv(2).hasBias(false).build()),
                imageCase("zero_padding", stem(), new ZeroPaddingLayer(1, 2, 0, 3), conv(2).stride(2, 2).build()),
                imageCase("separable", stem(), separable(1).build()),
                imageCase("separable_no_bias", stem(), separable(1).hasBias(false).build()),
                imageCase("separable_multiplier", stem(), separable(2).build()),
                imageCase("separable_multiplier_no_bias", stem(),
                        separable(2).hasBias(false).convolutionMode(ConvolutionMode.Same).build()),
                // The bias is stored first but listed last, so DL4J decays a range that is shifted by its length.
                imageCase("separable_l2", stem(), separable(2).l2(0.2).updater(new Adam(0.01)).build()),
                imageCase("depthwise", stem(), depthwise(1).build()),
                imageCase("depthwise_multiplier", stem(), depthwise(2).build()),
                imageCase("depthwise_l2", stem(), depthwise(2).l2(0.2).updater(new Adam(0.01)).build()));
    }

    private static Layer stem() {
        return conv(3).kernelSize(1, 1).build();
    }

    private static SeparableConvolution2D.Builder separable(int multiplier) {
        return new SeparableConvolution2D.Builder(3, 2).stride(2, 2).depthMultiplier(multiplier).nOut(4);
    }

    private static DepthwiseConvolution2D.Builder depthwise(int multiplier) {
        return new DepthwiseConvolution2D.Builder(4, 2).stride(2, 2).depthMultiplier(multiplier);
    }
}
