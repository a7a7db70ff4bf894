package crossckpt.oracle;

import ai.djl.basicmodelzoo.basic.Mlp;
import ai.djl.modality.nlp.DefaultVocabulary;
import ai.djl.modality.nlp.embedding.TrainableWordEmbedding;
import ai.djl.ndarray.NDArrays;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Activation;
import ai.djl.nn.Block;
import ai.djl.nn.Blocks;
import ai.djl.nn.LambdaBlock;
import ai.djl.nn.ParallelBlock;
import ai.djl.nn.SequentialBlock;
import ai.djl.nn.convolutional.Conv1d;
import ai.djl.nn.convolutional.Conv2d;
import ai.djl.nn.core.Linear;
import ai.djl.nn.norm.BatchNorm;
import ai.djl.nn.norm.Dropout;
import ai.djl.nn.norm.LayerNorm;
import ai.djl.nn.pooling.Pool;
import ai.djl.nn.recurrent.GRU;
import ai.djl.nn.recurrent.LSTM;
import ai.djl.nn.recurrent.RNN;

import java.util.Arrays;

/** The named networks. Each has three outputs. No two axes are equally long, so that a swap cannot pass. */
final class Networks {

    private Networks() {}

    static Block build(String name) {
        if (name.startsWith("mlp:")) {
            int[] sizes = Arrays.stream(name.substring(4).split(",")).mapToInt(Integer::parseInt).toArray();
            return new Mlp(sizes[0], sizes[sizes.length - 1], Arrays.copyOfRange(sizes, 1, sizes.length - 1));
        }
        switch (name) {
            case "linear":
                return linear(3);
            case "cnn_bn":
                return cnnBatchNorm();
            case "conv_groups":
                return convGroups();
            case "conv1d":
                return conv1d();
            case "avg_pool":
                return avgPool();
            case "max_pool":
                return maxPool();
            case "global_pool":
                return globalPool();
            case "residual":
                return residual();
            case "resnet":
                return resnet();
            case "own_function":
                return headed(linear(7), LambdaBlock.singleton(x -> x.square().add(1).log()));
            case "concat":
                return concat();
            case "activations":
                return activations();
            case "anonymous_activations":
                return anonymousActivations();
            case "layer_norm":
                return headed(linear(7), LayerNorm.builder().optEpsilon(1e-3f).build(), Activation.tanhBlock());
            case "batch_norm_fixed_scale":
                return headed(
                        Linear.builder().setUnits(7).optBias(false).build(),
                        BatchNorm.builder().optScale(false).build(),
                        Activation.tanhBlock());
            case "dropout":
                return headed(linear(7), Activation.reluBlock(), Dropout.builder().optRate(0.3f).build());
            case "embedding":
                return embedding();
            case "lstm":
                return recurrent(LSTM.builder().setStateSize(2).setNumLayers(1).build());
            case "lstm_stacked":
                return recurrent(LSTM.builder().setStateSize(2).setNumLayers(2).build());
            case "lstm_last_step":
                return headed(
                        LSTM.builder().setStateSize(2).setNumLayers(1).build(),
                        new LambdaBlock(list -> new NDList(list.head().get(":, -1, :"))));
            case "gru":
                return recurrent(GRU.builder().setStateSize(2).setNumLayers(1).build());
            case "gru_stacked":
                return recurrent(GRU.builder().setStateSize(2).setNumLayers(2).build());
            case "rnn":
                return recurrent(rnn(RNN.Activation.TANH, 1));
            case "rnn_stacked":
                return recurrent(rnn(RNN.Activation.RELU, 2));
            default:
                throw new IllegalArgumentException("There is no network called " + name);
        }
    }

    private static Block cnnBatchNorm() {
        return headed(
                Conv2d.builder()
                        .setFilters(3)
                        .setKernelShape(new Shape(3, 2))
                        .optPadding(new Shape(1, 0))
                        .optBias(false)
                        .build(),
                BatchNorm.builder().optMomentum(0.8f).optEpsilon(1e-3f).build(),
                Activation.reluBlock(),
                Pool.maxPool2dBlock(new Shape(2, 2)),
                conv(5, 2, 1),
                Activation.reluBlock(),
                Blocks.batchFlattenBlock());
    }

    private static Block convGroups() {
        return headed(
                Conv2d.builder()
                        .setFilters(6)
                        .setKernelShape(new Shape(3, 2))
                        .optStride(new Shape(2, 1))
                        .optPadding(new Shape(0, 1))
                        .optDilation(new Shape(1, 3))
                        .optGroups(2)
                        .build(),
                Activation.tanhBlock(),
                Blocks.batchFlattenBlock());
    }

    private static Block conv1d() {
        return headed(
                Conv1d.builder()
                        .setFilters(5)
                        .setKernelShape(new Shape(3))
                        .optStride(new Shape(2))
                        .optPadding(new Shape(1))
                        .build(),
                Activation.reluBlock(),
                Pool.maxPool1dBlock(new Shape(2)),
                Blocks.batchFlattenBlock());
    }

    /** The second pool asks for its padding not to count, which the PyTorch engine ignores. */
    private static Block avgPool() {
        return headed(
                conv(3, 2, 1),
                Activation.sigmoidBlock(),
                Pool.avgPool2dBlock(new Shape(3, 2), new Shape(1, 2), new Shape(1, 0)),
                Pool.avgPool2dBlock(new Shape(2, 3), new Shape(2, 1), new Shape(0, 1), false, false),
                Blocks.batchFlattenBlock());
    }

    /** Overlapping windows with padding, then ceil mode. */
    private static Block maxPool() {
        return headed(
                conv(3, 2, 1),
                Pool.maxPool2dBlock(new Shape(3, 2), new Shape(1, 2), new Shape(1, 0)),
                Pool.maxPool2dBlock(new Shape(2, 2), new Shape(2, 2), new Shape(0, 0), true),
                Blocks.batchFlattenBlock());
    }

    private static Block globalPool() {
        return headed(conv(5, 3, 2), concatenated(Pool.globalAvgPool2dBlock(), Pool.globalMaxPool2dBlock()));
    }

    private static Block residual() {
        Block branch = new SequentialBlock().addAll(linear(6), Activation.tanhBlock(), linear(7));
        Block sum = new ParallelBlock(
                lists -> new NDList(lists.get(0).head().add(lists.get(1).head())),
                Arrays.asList(branch, Blocks.identityBlock()));
        return headed(linear(7), sum, Activation.reluBlock());
    }

    /** As in DJL's model zoo, the ReLU is inside the merge and leaves no record. */
    private static Block resnet() {
        Block branch = new SequentialBlock().addAll(linear(6), Activation.tanhBlock(), linear(7));
        Block unit = new ParallelBlock(
                lists -> new NDList(Activation.relu(lists.get(0).head().add(lists.get(1).head()))),
                Arrays.asList(branch, new SequentialBlock().add(Blocks.identityBlock())));
        return headed(new SequentialBlock().addAll(linear(7), Activation.tanhBlock()), unit);
    }

    private static Block concat() {
        Block branch = new SequentialBlock().addAll(linear(6), Activation.tanhBlock());
        return headed(concatenated(branch, linear(2), Blocks.identityBlock()));
    }

    /** Side by side, so that none hides the gradient of another. */
    private static Block activations() {
        return headed(
                linear(2),
                concatenated(
                        Activation.reluBlock(),
                        Activation.sigmoidBlock(),
                        Activation.tanhBlock(),
                        Activation.softPlusBlock(),
                        Activation.softSignBlock(),
                        Activation.leakyReluBlock(0.2f),
                        Activation.eluBlock(0.7f),
                        Activation.seluBlock(),
                        Activation.geluBlock(),
                        Activation.swishBlock(1.5f),
                        Activation.mishBlock()));
    }

    /** Only a sample can identify these. The last is named after a class that the JVM generates. */
    private static Block anonymousActivations() {
        return headed(
                linear(7),
                new LambdaBlock(Activation::sigmoid),
                linear(6),
                new LambdaBlock(Activation::tanh),
                linear(8),
                LambdaBlock.singleton(Activation::relu));
    }

    private static Block embedding() {
        DefaultVocabulary words = new DefaultVocabulary(Arrays.asList("a b c d e f g h i j k".split(" ")));
        return headed(new TrainableWordEmbedding(words, 2), Blocks.batchFlattenBlock());
    }

    /** Wider than the gated cells: two ReLU units can both be dead from the start. */
    private static Block rnn(RNN.Activation activation, int layers) {
        return RNN.builder().setActivation(activation).setStateSize(6).setNumLayers(layers).build();
    }

    private static Block recurrent(Block cell) {
        return headed(cell, Blocks.batchFlattenBlock());
    }

    private static Block concatenated(Block... branches) {
        return new ParallelBlock(
                lists -> {
                    NDList heads = new NDList();
                    lists.forEach(list -> heads.add(list.head()));
                    return new NDList(NDArrays.concat(heads, 1));
                },
                Arrays.asList(branches));
    }

    private static Block headed(Block... body) {
        return new SequentialBlock().addAll(body).add(linear(3));
    }

    private static Block conv(int filters, int height, int width) {
        return Conv2d.builder().setFilters(filters).setKernelShape(new Shape(height, width)).build();
    }

    private static Block linear(int units) {
        return Linear.builder().setUnits(units).build();
    }
}
