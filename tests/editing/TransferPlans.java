import java.io.File;
import java.io.IOException;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.graph.ElementWiseVertex;
import org.deeplearning4j.nn.conf.graph.MergeVertex;
import org.deeplearning4j.nn.conf.inputs.InputType;
import org.deeplearning4j.nn.conf.layers.*;
import org.deeplearning4j.nn.conf.preprocessor.CnnToFeedForwardPreProcessor;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.nn.transferlearning.FineTuneConfiguration;
import org.deeplearning4j.nn.transferlearning.TransferLearning;
import org.deeplearning4j.nn.weights.WeightInit;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.learning.config.Adam;
import org.nd4j.linalg.lossfunctions.LossFunctions.LossFunction;

/** Trains three small models, and saves them with what DL4J's TransferLearning makes of them. */
public class TransferPlans {
    static String folder;

    public static void main(String[] args) throws IOException {
        folder = args[0];
        MultiLayerNetwork mlp = trained(base().list()
                .layer(dense(5, 7)).layer(dense(7, 6)).layer(dense(6, 4)).layer(output(4, 3)), 5);
        save("mlp", mlp);
        save("new_head", from(mlp).setFeatureExtractor(1).removeOutputLayer().addLayer(output(4, 2)).build());
        save("wider", from(mlp).setFeatureExtractor(0).nOutReplace(1, 9, WeightInit.XAVIER).build());
        save("deeper", from(mlp).setFeatureExtractor(1).removeLayersFromOutput(2)
                .addLayer(dense(6, 8)).addLayer(dense(8, 5)).addLayer(output(5, 2)).build());

        MultiLayerNetwork cnn = trained(base().list()
                .layer(new ConvolutionLayer.Builder(3, 2).nOut(3).hasBias(false).activation(Activation.IDENTITY).build())
                .layer(new BatchNormalization.Builder().build())
                .layer(new ConvolutionLayer.Builder(2, 2).nOut(4).build())
                .layer(new SubsamplingLayer.Builder(PoolingType.MAX).kernelSize(2, 2).stride(2, 2).build())
                .layer(dense(24, 6)).layer(output(6, 3))
                .setInputType(InputType.convolutional(7, 8, 2)), 2, 7, 8);
        save("cnn", cnn);
        save("more_classes", from(cnn).setFeatureExtractor(3).nOutReplace(5, 5, WeightInit.XAVIER).build());
        save("shorter", from(cnn).setFeatureExtractor(1).removeLayersFromOutput(3)
                .addLayer(output(96, 2)).setInputPreProcessor(3, new CnnToFeedForwardPreProcessor(4, 6, 4)).build());

        ComputationGraph graph = new ComputationGraph(base().graphBuilder().addInputs("in")
                .addLayer("stem", dense(5, 7), "in")
                .addLayer("left", dense(7, 6), "stem")
                .addLayer("right", dense(7, 6), "stem")
                .addVertex("sum", new ElementWiseVertex(ElementWiseVertex.Op.Add), "left", "right")
                .addLayer("neck", dense(6, 4), "sum")
                .addLayer("out", output(4, 3), "neck")
                .setOutputs("out").build());
        graph.init();
        for (int step = 0; step < 3; step++) {
            graph.fit(new INDArray[] {Nd4j.randn(3, 5)}, new INDArray[] {Nd4j.eye(3)});
        }
        save("graph", graph);
        save("one_branch", from(graph).setFeatureExtractor("left").nOutReplace("neck", 8, WeightInit.XAVIER).build());
        save("swapped_vertex", from(graph).setFeatureExtractor("stem")
                .removeVertexKeepConnections("right").addLayer("right", dense(7, 6), "stem").build());
        save("two_heads", from(graph).setFeatureExtractor("sum").removeVertexAndConnections("out")
                .addInputs("extra")
                .addVertex("joined", new MergeVertex(), "neck", "extra")
                .addLayer("kind", output(6, 2), "joined")
                .addLayer("size", output(6, 5), "sum")
                .setOutputs("kind", "size").build());
    }

    static NeuralNetConfiguration.Builder base() {
        return new NeuralNetConfiguration.Builder().seed(1).updater(new Adam(0.01)).activation(Activation.TANH);
    }

    static FineTuneConfiguration tuning() {
        return new FineTuneConfiguration.Builder().seed(2).updater(new Adam(0.002)).build();
    }

    static TransferLearning.Builder from(MultiLayerNetwork model) {
        return new TransferLearning.Builder(model).fineTuneConfiguration(tuning());
    }

    static TransferLearning.GraphBuilder from(ComputationGraph model) {
        return new TransferLearning.GraphBuilder(model).fineTuneConfiguration(tuning());
    }

    static Layer dense(int inputs, int outputs) {
        return new DenseLayer.Builder().nIn(inputs).nOut(outputs).activation(Activation.TANH).build();
    }

    static Layer output(int inputs, int outputs) {
        return new OutputLayer.Builder(LossFunction.MCXENT).nIn(inputs).nOut(outputs)
                .activation(Activation.SOFTMAX).build();
    }

    static MultiLayerNetwork trained(NeuralNetConfiguration.ListBuilder layers, long... row) {
        MultiLayerNetwork model = new MultiLayerNetwork(layers.build());
        model.init();
        long[] shape = new long[row.length + 1];
        shape[0] = 3;
        System.arraycopy(row, 0, shape, 1, row.length);
        for (int step = 0; step < 3; step++) {
            model.fit(Nd4j.randn(shape), Nd4j.eye(3));
        }
        return model;
    }

    static void save(String name, Model model) throws IOException {
        ModelSerializer.writeModel(model, new File(folder, name + ".zip"), true);
    }
}
