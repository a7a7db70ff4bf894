package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.IMAGE;
import static crossckpt.oracle.cases.Parts.IMAGES;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.activation;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.graph;
import static crossckpt.oracle.cases.Parts.settings;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.ArrayList;
import java.util.List;
import java.util.function.Supplier;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.ConvolutionMode;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.graph.ElementWiseVertex;
import org.deeplearning4j.nn.conf.graph.MergeVertex;
import org.deeplearning4j.nn.conf.inputs.InputType;
import org.deeplearning4j.nn.conf.layers.BatchNormalization;
import org.deeplearning4j.nn.conf.layers.GlobalPoolingLayer;
import org.deeplearning4j.nn.conf.layers.PoolingType;
import org.deeplearning4j.nn.conf.layers.SubsamplingLayer;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.learning.config.Adam;

/** Three whole architectures under each of three updaters, and the README's example. */
final class ReferenceCases {
    private static final Data FLAT_IMAGES = Data.of(Data.normal(12 * 9), Data.oneHot(CLASSES));

    private ReferenceCases() {}

    static List<Case> all() {
        List<Case> cases = new ArrayList<>();
        cases.addAll(architectures("sgd", Parts::sgd));
        cases.addAll(architectures("nesterovs", Parts::nesterovs));
        cases.addAll(architectures("adam", Parts::adam));
        cases.add(new Case("example", Data.spiral(), ReferenceCases::example)
                .batchSize(30).steps(60, 20).keep(Case.Keep.HISTORY));
        return cases;
    }

    private static List<Case> architectures(String updater, Supplier<NeuralNetConfiguration.Builder> settings) {
        return List.of(
                new Case("mlp_" + updater, VECTORS, () -> reluMlp(settings.get())).batchSize(8).steps(7, 20),
                new Case("lenet_bn_" + updater, FLAT_IMAGES, () -> lenet(settings.get())).batchSize(6).steps(7, 20),
                new Case("residual_" + updater, IMAGES, () -> residual(settings.get())).batchSize(6).steps(7, 20));
    }

    private static Model reluMlp(NeuralNetConfiguration.Builder settings) {
        return stack(settings, VECTOR,
                dense(7).activation(Activation.RELU).build(), dense(4).build(), classifier().build());
    }

    private static Model lenet(NeuralNetConfiguration.Builder settings) {
        return stack(settings, InputType.convolutionalFlat(12, 9, 1),
                conv(3).hasBias(false).activation(Activation.IDENTITY).build(),
                new BatchNormalization.Builder().build(),
                activation(Activation.RELU),
                new SubsamplingLayer.Builder(PoolingType.MAX).kernelSize(2, 3).stride(2, 1).build(),
                conv(4).build(),
                new SubsamplingLayer.Builder(PoolingType.AVG).kernelSize(2, 3).stride(1, 1).build(),
                dense(7).activation(Activation.RELU).build(),
                classifier().build());
    }

    private static Model residual(NeuralNetConfiguration.Builder settings) {
        return graph(settings.convolutionMode(ConvolutionMode.Same).graphBuilder()
                .addInputs("image").setInputTypes(IMAGE)
                .addLayer("stem", conv(4).hasBias(false).activation(Activation.IDENTITY).build(), "image")
                .addLayer("stem_bn", new BatchNormalization.Builder().build(), "stem")
                .addLayer("stem_relu", activation(Activation.RELU), "stem_bn")
                .addLayer("block", conv(4).hasBias(false).activation(Activation.IDENTITY).build(), "stem_relu")
                .addLayer("block_bn", new BatchNormalization.Builder().build(), "block")
                .addVertex("add", new ElementWiseVertex(ElementWiseVertex.Op.Add), "block_bn", "stem_relu")
                .addLayer("block_relu", activation(Activation.RELU), "add")
                .addLayer("side", conv(3).build(), "stem_relu")
                .addVertex("merge", new MergeVertex(), "block_relu", "side")
                .addLayer("pool", new GlobalPoolingLayer.Builder(PoolingType.AVG).build(), "merge")
                .addLayer("out", classifier().build(), "pool")
                .setOutputs("out"));
    }

    private static Model example() {
        return stack(settings(new Adam(0.01)).activation(Activation.RELU), InputType.feedForward(2),
                dense(24).build(), dense(16).build(), classifier().build());
    }
}
