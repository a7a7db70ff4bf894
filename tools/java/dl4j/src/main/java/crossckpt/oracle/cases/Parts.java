package crossckpt.oracle.cases;

import java.util.Random;
import java.util.stream.Stream;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.ComputationGraphConfiguration.GraphBuilder;
import org.deeplearning4j.nn.conf.MultiLayerConfiguration;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.RNNFormat;
import org.deeplearning4j.nn.conf.inputs.InputType;
import org.deeplearning4j.nn.conf.layers.ActivationLayer;
import org.deeplearning4j.nn.conf.layers.ConvolutionLayer;
import org.deeplearning4j.nn.conf.layers.DenseLayer;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.deeplearning4j.nn.conf.layers.OutputLayer;
import org.deeplearning4j.nn.conf.layers.RnnOutputLayer;
import org.deeplearning4j.nn.conf.layers.recurrent.SimpleRnn;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.nn.weights.WeightInit;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.learning.config.Adam;
import org.nd4j.linalg.learning.config.IUpdater;
import org.nd4j.linalg.learning.config.Nesterovs;
import org.nd4j.linalg.learning.config.Sgd;
import org.nd4j.linalg.lossfunctions.ILossFunction;
import org.nd4j.linalg.lossfunctions.impl.LossMCXENT;
import org.nd4j.linalg.lossfunctions.impl.LossMSE;

/** What the cases are assembled from. No two sizes are equal where a transposition could hide behind them. */
final class Parts {
    static final long SEED = 7;
    static final int FEATURES = 5;
    static final int CLASSES = 3;
    static final int CHANNELS = 2;
    static final int HEIGHT = 8;
    static final int WIDTH = 5;
    static final int STEPS = 7;
    static final INDArray CLASS_WEIGHTS = Nd4j.createFromArray(new float[][] {{0.5f, 2, 1.25f}});
    static final Data SEQUENCES = Data.of(Data.normal(FEATURES, STEPS), Data.normal(CLASSES, STEPS));
    static final Data LABELLED_SEQUENCES = Data.of(Data.normal(FEATURES, STEPS), Data.oneHot(CLASSES));
    static final InputType SEQUENCE = InputType.recurrent(FEATURES, STEPS);
    static final Data VECTORS = Data.of(Data.normal(FEATURES), Data.oneHot(CLASSES));
    static final Data REGRESSION = Data.of(Data.normal(FEATURES), Data.normal(CLASSES));
    static final Data IMAGES = Data.of(Data.normal(CHANNELS, HEIGHT, WIDTH), Data.oneHot(CLASSES));
    static final InputType VECTOR = InputType.feedForward(FEATURES);
    static final InputType IMAGE = InputType.convolutional(HEIGHT, WIDTH, CHANNELS);

    private Parts() {}

    static NeuralNetConfiguration.Builder settings(IUpdater updater) {
        return new NeuralNetConfiguration.Builder()
                .seed(SEED).weightInit(WeightInit.XAVIER).activation(Activation.TANH).updater(updater);
    }

    /** The default for cases about gradients: unlike Adam, it does not hide a gradient that is off by a factor. */
    static NeuralNetConfiguration.Builder sgd() {
        return settings(new Sgd(0.05));
    }

    static NeuralNetConfiguration.Builder nesterovs() {
        return settings(new Nesterovs(0.02, 0.9));
    }

    static NeuralNetConfiguration.Builder adam() {
        return settings(new Adam(0.01));
    }

    static DenseLayer.Builder dense(int width) {
        return new DenseLayer.Builder().nOut(width);
    }

    static ConvolutionLayer.Builder conv(int channels) {
        return new ConvolutionLayer.Builder(3, 2).nOut(channels);
    }

    static Layer activation(Activation function) {
        return new ActivationLayer(function);
    }

    static OutputLayer.Builder output(ILossFunction loss, Activation function) {
        return new OutputLayer.Builder(loss).activation(function).nOut(CLASSES);
    }

    static OutputLayer.Builder classifier() {
        return output(new LossMCXENT(), Activation.SOFTMAX);
    }

    static Model mlp(NeuralNetConfiguration.Builder settings) {
        return stack(settings, VECTOR, dense(6).build(), dense(4).build(), classifier().build());
    }

    /** A case of plain SGD on images: the given layers, then a classifier. */
    static Case imageCase(String name, Layer... layers) {
        return new Case(name, IMAGES, () -> stack(sgd(), IMAGE, followedBy(layers, classifier().build())));
    }

    /** A case of plain SGD on sequences: a small recurrent layer, the given layers, and an output at each step. */
    static Case sequenceCase(String name, Layer... layers) {
        return new Case(name, SEQUENCES,
                () -> stack(sgd(), SEQUENCE, between(rnn(6).build(), layers, eachStep().build())));
    }

    static SimpleRnn.Builder rnn(int width) {
        return new SimpleRnn.Builder().nOut(width);
    }

    static RnnOutputLayer.Builder eachStep() {
        return new RnnOutputLayer.Builder(new LossMSE()).dataFormat(RNNFormat.NCW).activation(Activation.IDENTITY)
                .nOut(CLASSES);
    }

    static Layer[] followedBy(Layer[] layers, Layer last) {
        return Stream.concat(Stream.of(layers), Stream.of(last)).toArray(Layer[]::new);
    }

    static Layer[] between(Layer first, Layer[] layers, Layer last) {
        return Stream.concat(Stream.of(first), Stream.of(followedBy(layers, last))).toArray(Layer[]::new);
    }

    static MultiLayerNetwork stack(NeuralNetConfiguration.Builder settings, InputType input, Layer... layers) {
        return stack(settings.list(layers).setInputType(input));
    }

    static MultiLayerNetwork stack(MultiLayerConfiguration.Builder layers) {
        return initialized(new MultiLayerNetwork(layers.build()));
    }

    static ComputationGraph graph(GraphBuilder vertices) {
        return initialized(new ComputationGraph(vertices.build()));
    }

    /** Adds noise, so that biases and batch-norm terms differ from 0 and 1 even in layers that never train. */
    private static <M extends Model> M initialized(M model) {
        model.init();
        INDArray flat = model.params();
        INDArray noise = Data.scaled(0.1, 0, flat.length()).generate(new Random(SEED), 1);
        flat.addi(noise.castTo(flat.dataType()).reshape(flat.shape()));
        return model;
    }
}
