import java.io.File;
import java.io.PrintWriter;
import java.lang.reflect.Constructor;
import java.lang.reflect.InvocationTargetException;
import java.lang.reflect.Method;
import java.nio.file.Files;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Random;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.api.OptimizationAlgorithm;
import org.deeplearning4j.nn.conf.BackpropType;
import org.deeplearning4j.nn.conf.ComputationGraphConfiguration.GraphBuilder;
import org.deeplearning4j.nn.conf.GradientNormalization;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration.ListBuilder;
import org.deeplearning4j.nn.conf.Updater;
import org.deeplearning4j.nn.conf.graph.MergeVertex;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.deeplearning4j.nn.conf.preprocessor.CnnToFeedForwardPreProcessor;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.DataSet;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.lossfunctions.LossFunctions.LossFunction;

/**
 * Trains, saves, restores and records small networks on any release from 0.5.0 on. What differs between the releases'
 * builders is called by reflection. Arguments: a folder, then the names of cases.
 */
public class OldRun {
    static final int ROWS = 4;
    static final int STEPS = 6;
    static final String LAYERS = "org.deeplearning4j.nn.conf.layers.";

    /** The shapes are those of one row. */
    record Case(Model model, int[] input, int[] label) {}

    public static void main(String[] arguments) throws Exception {
        for (String name : Arrays.copyOfRange(arguments, 1, arguments.length)) {
            File folder = Files.createDirectories(new File(arguments[0], name).toPath()).toFile();
            run(build(name), folder);
        }
        System.exit(0);
    }

    static Case build(String name) throws Exception {
        int[] image = {2, 6, 5};
        int[] sequence = {5, 7};
        int[] classes = {3};
        switch (name) {
            case "cnn_rmsprop", "cnn_adam", "cnn_batchnorm", "depthwise" -> {
                Object first = name.equals("depthwise")
                        ? call(layer("DepthwiseConvolution2D", 2, 4, "tanh"), "depthMultiplier", 2)
                        : layer("ConvolutionLayer", 2, 4, "tanh");
                List<Object> layers = new ArrayList<>(List.of(call(first, "kernelSize", (Object) new int[] {3, 2})));
                if (name.equals("cnn_batchnorm")) {
                    layers.add(call(layer("BatchNormalization", 4, 4, "identity"), "eps", 0.05));
                }
                layers.add(layer("DenseLayer", 64, 6, "tanh"));
                layers.add(classifier("OutputLayer", 6));
                NeuralNetConfiguration.Builder settings = settings(name.equals("cnn_rmsprop") ? "RMSPROP" : "ADAM");
                if (name.equals("cnn_adam")) {
                    settings.gradientNormalization(GradientNormalization.ClipL2PerParamType)
                            .gradientNormalizationThreshold(1.5);
                }
                ListBuilder list = list(name.equals("depthwise") ? settings.l1(0).l2(0) : settings, layers.toArray());
                list.inputPreProcessor(layers.size() - 2, new CnnToFeedForwardPreProcessor(4, 4, 4));
                return new Case(new MultiLayerNetwork(list.build()), image, classes);
            }
            case "mlp_squares", "mlp_adagrad", "mlp_adabelief", "mlp_scheduled" -> {
                NeuralNetConfiguration.Builder settings = settings(name.equals("mlp_adagrad") ? "ADAGRAD" : "NESTEROVS");
                if (name.equals("mlp_adabelief")) {
                    call(settings, "updater", make("org.nd4j.linalg.learning.config.AdaBelief", 0.01, 0.8, 0.9, 1e-3));
                } else if (name.equals("mlp_scheduled")) {
                    settings = settings("ADAM");
                    call(settings, "biasLearningRate", 0.03);
                    call(settings, "learningRateDecayPolicy", "Schedule");
                    call(settings, "learningRateSchedule", new java.util.HashMap<>(java.util.Map.of(2, 0.02, 6, 0.005)));
                }
                Object hidden = layer("DenseLayer", 5, 6, "tanh");
                Object output = call(layer("OutputLayer", 6, 3, "sigmoid"), "lossFunction", LossFunction.MSE);
                return new Case(new MultiLayerNetwork(list(settings, hidden, output).build()), new int[] {5}, classes);
            }
            case "frozen" -> {
                ListBuilder list = list(settings("ADAM").l1(0).l2(0), layer("DenseLayer", 5, 6, "tanh"),
                        layer("DenseLayer", 6, 4, "tanh"), classifier("OutputLayer", 4));
                MultiLayerNetwork whole = new MultiLayerNetwork(list.build());
                whole.init();
                Object transfer = make("org.deeplearning4j.nn.transferlearning.TransferLearning$Builder", whole);
                call(transfer, "fineTuneConfiguration",
                        call(make("org.deeplearning4j.nn.transferlearning.FineTuneConfiguration$Builder"), "build"));
                return new Case((Model) call(call(transfer, "setFeatureExtractor", 0), "build"), new int[] {5}, classes);
            }
            case "graph_adam" -> {
                // Listed out of running order, since the state and the parameters once followed different ones.
                GraphBuilder graph = settings("ADAM").graphBuilder().addInputs("in")
                        .addLayer("out", built(classifier("OutputLayer", 10)), "both")
                        .addLayer("second", built(layer("DenseLayer", 6, 4, "tanh")), "first")
                        .addVertex("both", new MergeVertex(), "second", "first")
                        .addLayer("first", built(layer("DenseLayer", 5, 6, "tanh")), "in").setOutputs("out");
                return new Case(new ComputationGraph(graph.build()), new int[] {5}, classes);
            }
            case "lstm_truncated" -> {
                ListBuilder list = list(settings("ADAM"), layer("GravesLSTM", 5, 4, "tanh"), classifier("RnnOutputLayer", 4));
                list.backpropType(BackpropType.TruncatedBPTT).tBPTTForwardLength(3).tBPTTBackwardLength(3);
                return new Case(new MultiLayerNetwork(list.build()), new int[] {5, 6}, new int[] {3, 6});
            }
            case "conv1d" -> {
                Object convolution = call(make(LAYERS + "Convolution1DLayer$Builder", 3), "nIn", 5);
                ListBuilder list = list(settings("ADAM"), call(convolution, "nOut", 4),
                        make(LAYERS + "GlobalPoolingLayer$Builder"), classifier("OutputLayer", 4));
                return new Case(new MultiLayerNetwork(list.build()), sequence, classes);
            }
            default -> throw new IllegalArgumentException("no case is named " + name);
        }
    }

    static NeuralNetConfiguration.Builder settings(String updater) throws Exception {
        NeuralNetConfiguration.Builder settings = new NeuralNetConfiguration.Builder().seed(7L).l1(0.01).l2(0.05)
                .optimizationAlgo(OptimizationAlgorithm.STOCHASTIC_GRADIENT_DESCENT);
        try {
            call(settings, "regularization", true);
            call(settings, "iterations", 1);
            call(settings, "learningRate", 0.02);
            return settings.updater(Updater.valueOf(updater));
        } catch (NoSuchMethodException since100) {
            String kind = updater.charAt(0) + updater.substring(1).toLowerCase();
            call(settings, "updater", make("org.nd4j.linalg.learning.config." + kind, 0.02));
            return settings;
        }
    }

    static Object layer(String kind, int inputs, int outputs, String activation) throws Exception {
        Object builder = make(LAYERS + kind + "$Builder");
        return call(call(call(builder, "nIn", inputs), "nOut", outputs), "activation", activation);
    }

    static Object classifier(String kind, int inputs) throws Exception {
        return call(layer(kind, inputs, 3, "softmax"), "lossFunction", LossFunction.MCXENT);
    }

    static Layer built(Object builder) throws Exception {
        return (Layer) call(builder, "build");
    }

    static ListBuilder list(NeuralNetConfiguration.Builder settings, Object... layers) throws Exception {
        ListBuilder list = settings.list();
        for (int i = 0; i < layers.length; i++) {
            list.layer(i, built(layers[i]));
        }
        try {
            call(call(list, "backprop", true), "pretrain", false);
        } catch (NoSuchMethodException alwaysSo) {
            return list;
        }
        return list;
    }

    /** Writes model.zip, final.zip, and arrays.txt with a line for each array: its name, shape and values. */
    static void run(Case each, File folder) throws Exception {
        Random random = new Random(7);
        List<DataSet> batches = new ArrayList<>();
        for (int step = 0; step < STEPS; step++) {
            batches.add(new DataSet(normal(random, each.input()), oneHot(random, each.label())));
        }
        call(each.model(), "init");
        for (DataSet batch : batches.subList(2, STEPS)) {
            call(each.model(), "fit", batch);
        }
        File zip = new File(folder, "model.zip");
        ModelSerializer.writeModel(each.model(), zip, true);
        Model model = each.model() instanceof ComputationGraph
                ? ModelSerializer.restoreComputationGraph(zip) : ModelSerializer.restoreMultiLayerNetwork(zip);
        if (folder.getName().equals("mlp_scheduled")) {
            // 0.9 splits a restored state by the rates of the moment, and so scrambles this one.
            model = each.model();
        }
        try (PrintWriter text = new PrintWriter(new File(folder, "arrays.txt"))) {
            INDArray first = batches.get(0).getFeatures();
            print(text, "output", model instanceof ComputationGraph graph ? graph.output(false, first)[0]
                    : ((MultiLayerNetwork) model).output(first, false));
            for (DataSet batch : batches) {
                print(text, "x", batch.getFeatures());
                print(text, "y", batch.getLabels());
                call(model, "fit", batch);
                text.println("losses [1] " + model.score());
            }
        }
        ModelSerializer.writeModel(model, new File(folder, "final.zip"), true);
    }

    static void print(PrintWriter text, String name, INDArray array) {
        String shape = Arrays.deepToString(new Object[] {array.shape()}).replaceAll("^.| |.$", "");
        text.println(name + " " + shape + " " + Arrays.toString(array.dup('c').data().asFloat()).replace(" ", ""));
    }

    static INDArray normal(Random random, int[] row) {
        float[] values = new float[ROWS * Arrays.stream(row).reduce(1, (a, b) -> a * b)];
        for (int i = 0; i < values.length; i++) {
            values[i] = Math.round(16 * random.nextGaussian()) / 16f;
        }
        return batch(values, row);
    }

    static INDArray oneHot(Random random, int[] row) {
        int steps = row.length > 1 ? row[1] : 1;
        float[] values = new float[ROWS * row[0] * steps];
        for (int i = 0; i < ROWS * steps; i++) {
            values[(i / steps * row[0] + random.nextInt(row[0])) * steps + i % steps] = 1;
        }
        return batch(values, row);
    }

    static INDArray batch(float[] values, int[] row) {
        int[] shape = new int[row.length + 1];
        shape[0] = ROWS;
        System.arraycopy(row, 0, shape, 1, row.length);
        return Nd4j.create(values, shape, 'c');
    }

    static Object make(String name, Object... arguments) throws Exception {
        for (Constructor<?> constructor : Class.forName(name).getConstructors()) {
            try {
                return constructor.newInstance(arguments);
            } catch (IllegalArgumentException otherSignature) {
                continue;
            }
        }
        throw new NoSuchMethodException(name);
    }

    /** Calls the first method of this name that takes the argument. A string also names a constant of an enum. */
    static Object call(Object target, String name, Object... arguments) throws Exception {
        for (Method method : target.getClass().getMethods()) {
            if (!method.getName().equals(name) || method.getParameterCount() != arguments.length) {
                continue;
            }
            Object[] given = arguments.clone();
            if (given.length == 1 && given[0] instanceof String text && method.getParameterTypes()[0].isEnum()) {
                given[0] = Arrays.stream(method.getParameterTypes()[0].getEnumConstants())
                        .filter(constant -> constant.toString().equalsIgnoreCase(text)).findFirst().orElseThrow();
            }
            try {
                method.setAccessible(true);
                return method.invoke(target, given);
            } catch (IllegalArgumentException otherSignature) {
                continue;
            } catch (InvocationTargetException error) {
                throw new IllegalStateException(name, error.getCause());
            }
        }
        throw new NoSuchMethodException(name);
    }
}
