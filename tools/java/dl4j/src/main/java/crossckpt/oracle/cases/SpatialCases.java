package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CHANNELS;
import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.FEATURES;
import static crossckpt.oracle.cases.Parts.HEIGHT;
import static crossckpt.oracle.cases.Parts.IMAGE;
import static crossckpt.oracle.cases.Parts.LABELLED_SEQUENCES;
import static crossckpt.oracle.cases.Parts.SEQUENCE;
import static crossckpt.oracle.cases.Parts.STEPS;
import static crossckpt.oracle.cases.Parts.WIDTH;
import static crossckpt.oracle.cases.Parts.between;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.eachStep;
import static crossckpt.oracle.cases.Parts.followedBy;
import static crossckpt.oracle.cases.Parts.imageCase;
import static crossckpt.oracle.cases.Parts.nesterovs;
import static crossckpt.oracle.cases.Parts.sequenceCase;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import java.util.stream.Stream;
import org.deeplearning4j.nn.conf.CNN2DFormat;
import org.deeplearning4j.nn.conf.ConvolutionMode;
import org.deeplearning4j.nn.conf.RNNFormat;
import org.deeplearning4j.nn.conf.inputs.InputType;
import org.deeplearning4j.nn.conf.layers.BatchNormalization;
import org.deeplearning4j.nn.conf.layers.CnnLossLayer;
import org.deeplearning4j.nn.conf.layers.Convolution1DLayer;
import org.deeplearning4j.nn.conf.layers.Convolution3D;
import org.deeplearning4j.nn.conf.layers.Deconvolution2D;
import org.deeplearning4j.nn.conf.layers.Deconvolution3D;
import org.deeplearning4j.nn.conf.layers.DepthwiseConvolution2D;
import org.deeplearning4j.nn.conf.layers.GlobalPoolingLayer;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.deeplearning4j.nn.conf.layers.LocalResponseNormalization;
import org.deeplearning4j.nn.conf.layers.PReLULayer;
import org.deeplearning4j.nn.conf.layers.PoolingType;
import org.deeplearning4j.nn.conf.layers.SeparableConvolution2D;
import org.deeplearning4j.nn.conf.layers.SpaceToDepthLayer;
import org.deeplearning4j.nn.conf.layers.Subsampling1DLayer;
import org.deeplearning4j.nn.conf.layers.Subsampling3DLayer;
import org.deeplearning4j.nn.conf.layers.SubsamplingLayer;
import org.deeplearning4j.nn.conf.layers.Upsampling1D;
import org.deeplearning4j.nn.conf.layers.Upsampling2D;
import org.deeplearning4j.nn.conf.layers.Upsampling3D;
import org.deeplearning4j.nn.conf.layers.ZeroPadding1DLayer;
import org.deeplearning4j.nn.conf.layers.ZeroPadding3DLayer;
import org.deeplearning4j.nn.conf.layers.ZeroPaddingLayer;
import org.deeplearning4j.nn.conf.layers.convolutional.Cropping1D;
import org.deeplearning4j.nn.conf.layers.convolutional.Cropping2D;
import org.deeplearning4j.nn.conf.layers.convolutional.Cropping3D;
import org.deeplearning4j.nn.conf.layers.misc.FrozenLayer;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.lossfunctions.impl.LossMCXENT;

/** Sequences, volumes, channels last, and the layers that resize an image. */
final class SpatialCases {
    private static final Convolution3D.DataFormat FIRST = Convolution3D.DataFormat.NCDHW;
    private static final Convolution3D.DataFormat LAST = Convolution3D.DataFormat.NDHWC;
    private static final ConvolutionMode SAME = ConvolutionMode.Same;
    private static final CNN2DFormat NHWC = CNN2DFormat.NHWC;
    private static final Data VOLUMES = Data.of(Data.normal(CHANNELS, 4, 5, 3), Data.oneHot(CLASSES));

    private SpatialCases() {}

    static List<Case> all() {
        return Stream.of(sequences(), images(), channelsLast(), volumes()).flatMap(List::stream).toList();
    }

    private static List<Case> sequences() {
        return List.of(
                new Case("conv1d", LABELLED_SEQUENCES, () -> stack(nesterovs(), SEQUENCE, conv1d(6, 2).build(),
                        conv1d(4, 3).stride(2).padding(1).build(), average(), classifier().build())),
                pooled("conv1d_same", conv1d(4, 2).stride(2).convolutionMode(SAME).build()),
                pooled("conv1d_dilation", conv1d(4, 2).dilation(2).build()),
                sequenceCase("conv1d_causal", conv1d(4, 3).convolutionMode(ConvolutionMode.Causal).build(),
                        conv1d(2, 3).dilation(2).convolutionMode(ConvolutionMode.Causal).build()),
                new Case("conv1d_nwc", Data.of(Data.normal(STEPS, FEATURES), Data.normal(STEPS, CLASSES)),
                        () -> stack(sgd(), InputType.recurrent(FEATURES, STEPS, RNNFormat.NWC),
                                conv1d(4, 3).convolutionMode(SAME).activation(Activation.IDENTITY)
                                        .rnnDataFormat(RNNFormat.NWC).build(),
                                eachStep().dataFormat(RNNFormat.NWC).build())).steps(0, 1).keep(Case.Keep.OUTPUT),
                pooled("pool1d", new Subsampling1DLayer.Builder(3, 2).poolingType(PoolingType.MAX).build(),
                        new Subsampling1DLayer.Builder(2, 1).poolingType(PoolingType.AVG).convolutionMode(SAME).build()),
                pooled("resize1d", new ZeroPadding1DLayer(1, 2), conv1d(4, 2).build(), new Cropping1D(2, 1),
                        new Upsampling1D.Builder(2).build(), conv1d(2, 3).build()));
    }

    private static List<Case> images() {
        return List.of(
                imageCase("deconvolution", stem(), new Deconvolution2D.Builder(3, 2).stride(2, 1).padding(1, 0)
                        .nOut(2).build()),
                imageCase("deconvolution_same", stem(), new Deconvolution2D.Builder(3, 2).stride(2, 1)
                        .convolutionMode(SAME).nOut(2).build()),
                imageCase("deconvolution_dilation", stem(), new Deconvolution2D.Builder(3, 2).dilation(1, 2)
                        .hasBias(false).nOut(2).build()),
                imageCase("crop_upsample", stem(), new Cropping2D(1, 3, 0, 2),
                        new Upsampling2D.Builder().size(new int[] {2, 3}).build()),
                imageCase("space_to_depth", conv(3).build(), new SpaceToDepthLayer.Builder(2).build()),
                imageCase("lrn", conv(5).stride(2, 2).build(),
                        new LocalResponseNormalization.Builder().k(1.5).n(3).alpha(0.4).beta(0.6).build()),
                imageCase("lrn_even", new FrozenLayer(conv(6).stride(2, 2).build()),
                        new LocalResponseNormalization.Builder().k(1.5).n(4).alpha(0.4).beta(0.6).build()),
                imageCase("pool_pnorm", stem(), window(PoolingType.PNORM).pnorm(2).build()),
                imageCase("pool_pnorm_odd", stem(), window(PoolingType.PNORM).pnorm(3).padding(1, 1).build()),
                imageCase("pool_max_dilation", stem(), window(PoolingType.MAX).dilation(2, 2).build()),
                imageCase("global_pool_pnorm", stem(),
                        new GlobalPoolingLayer.Builder(PoolingType.PNORM).pnorm(3).build()),
                imageCase("prelu_image", conv(3).activation(Activation.IDENTITY).build(),
                        new PReLULayer.Builder().inputShape(3, 6, 4).build()),
                imageCase("prelu_shared", conv(4).stride(2, 2).activation(Activation.IDENTITY).build(),
                        new PReLULayer.Builder().inputShape(4, 3, 2).sharedAxes(2, 3).build(),
                        new PReLULayer.Builder().inputShape(4, 3, 2).sharedAxes(2).build()),
                new Case("cnn_loss_layer",
                        Data.of(Data.normal(CHANNELS, HEIGHT, WIDTH), Data.oneHot(CLASSES, 3, 2)),
                        () -> stack(sgd(), IMAGE, conv(CLASSES).stride(2, 2).build(),
                                new CnnLossLayer.Builder(new LossMCXENT()).activation(Activation.SOFTMAX).build())));
    }

    private static List<Case> channelsLast() {
        return List.of(
                last("nhwc", conv(3).dataFormat(NHWC).build(), window(PoolingType.MAX).dataFormat(NHWC).build()),
                last("nhwc_batchnorm", conv(4).hasBias(false).dataFormat(NHWC).build(),
                        new BatchNormalization.Builder().dataFormat(NHWC).build()),
                last("nhwc_resize", conv(3).dataFormat(NHWC).build(),
                        new ZeroPaddingLayer.Builder(1, 2, 0, 3).dataFormat(NHWC).build(),
                        new Cropping2D.Builder(2, 3, 1, 2).dataFormat(NHWC).build(),
                        new SpaceToDepthLayer.Builder(2).dataFormat(NHWC).build(),
                        new Upsampling2D.Builder().size(new int[] {2, 1}).dataFormat(NHWC).build()),
                last("nhwc_separable", conv(3).dataFormat(NHWC).build(),
                        new SeparableConvolution2D.Builder(3, 2).depthMultiplier(2).nOut(4).dataFormat(NHWC).build(),
                        new DepthwiseConvolution2D.Builder(2, 2).depthMultiplier(2).dataFormat(NHWC).build()),
                last("nhwc_global_pool", new LocalResponseNormalization.Builder().n(3).alpha(0.4).dataFormat(NHWC).build(),
                        conv(5).dataFormat(NHWC).build(), average()));
    }

    private static List<Case> volumes() {
        return List.of(
                volume("conv3d", conv3d(FIRST).stride(1, 2, 1).padding(0, 1, 1).nIn(3).nOut(2).build()),
                volume("conv3d_same", conv3d(FIRST).stride(2, 2, 1).convolutionMode(SAME).nIn(3).nOut(2).build()),
                volume("pool3d", new Subsampling3DLayer.Builder(PoolingType.MAX).kernelSize(2, 3, 1).stride(1, 1, 1)
                        .build(), new Subsampling3DLayer.Builder(PoolingType.AVG).kernelSize(2, 1, 2).stride(1, 2, 1)
                        .convolutionMode(SAME).build(), conv3d(FIRST).kernelSize(2, 1, 1).nIn(3).nOut(2).build()),
                volume("resize3d", new ZeroPadding3DLayer.Builder(1, 0, 0, 2, 1, 1).build(),
                        new Cropping3D(0, 2, 3, 1, 0, 2), new Upsampling3D.Builder().size(new int[] {1, 2, 3}).build(),
                        conv3d(FIRST).nIn(3).nOut(2).build()),
                volume("deconvolution3d", new Deconvolution3D.Builder().kernelSize(2, 3, 1).stride(1, 1, 2)
                        .dataFormat(FIRST).nIn(3).nOut(2).build()),
                new Case("conv3d_ndhwc", Data.of(Data.normal(4, 5, 3, CHANNELS), Data.oneHot(CLASSES)),
                        () -> stack(sgd(), InputType.convolutional3D(LAST, 4, 5, 3, CHANNELS),
                                conv3d(LAST).nOut(4).build(), classifier().build())));
    }

    private static Case pooled(String name, Layer... layers) {
        return new Case(name, LABELLED_SEQUENCES, () -> stack(sgd(), SEQUENCE,
                between(conv1d(6, 1).build(), followedBy(layers, average()), classifier().build())));
    }

    private static Case last(String name, Layer... layers) {
        return new Case(name, Data.of(Data.normal(HEIGHT, WIDTH, CHANNELS), Data.oneHot(CLASSES)), () -> stack(sgd(),
                InputType.convolutional(HEIGHT, WIDTH, CHANNELS, NHWC), followedBy(layers, classifier().build())));
    }

    /** From 3 channels to 2. The sizes are given, because DL4J works those of a volume out wrongly. */
    private static Case volume(String name, Layer... layers) {
        Layer first = conv3d(FIRST).kernelSize(1, 1, 1).nIn(CHANNELS).nOut(3).build();
        return new Case(name, VOLUMES,
                () -> stack(sgd().list(between(first, followedBy(layers, average()), classifier().nIn(2).build()))));
    }

    private static Layer stem() {
        return conv(3).kernelSize(1, 1).build();
    }

    private static Layer average() {
        return new GlobalPoolingLayer.Builder(PoolingType.AVG).build();
    }

    private static SubsamplingLayer.Builder window(PoolingType type) {
        return new SubsamplingLayer.Builder(type).kernelSize(3, 2).stride(2, 1);
    }

    private static Convolution1DLayer.Builder conv1d(int channels, int kernel) {
        return new Convolution1DLayer.Builder(kernel).nOut(channels);
    }

    private static Convolution3D.Builder conv3d(Convolution3D.DataFormat format) {
        return new Convolution3D.Builder(2, 3, 1).dataFormat(format);
    }
}
