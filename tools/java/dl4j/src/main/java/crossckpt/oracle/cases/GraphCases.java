package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CHANNELS;
import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.FEATURES;
import static crossckpt.oracle.cases.Parts.HEIGHT;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.WIDTH;
import static crossckpt.oracle.cases.Parts.adam;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.graph;
import static crossckpt.oracle.cases.Parts.nesterovs;
import static crossckpt.oracle.cases.Parts.output;
import static crossckpt.oracle.cases.Parts.sgd;

import java.util.List;
import java.util.Locale;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.ComputationGraphConfiguration.GraphBuilder;
import org.deeplearning4j.nn.conf.graph.ElementWiseVertex;
import org.deeplearning4j.nn.conf.graph.MergeVertex;
import org.deeplearning4j.nn.conf.graph.PreprocessorVertex;
import org.deeplearning4j.nn.conf.inputs.InputType;
import org.deeplearning4j.nn.conf.preprocessor.CnnToFeedForwardPreProcessor;
import org.deeplearning4j.nn.conf.preprocessor.FeedForwardToCnnPreProcessor;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.lossfunctions.impl.LossMSE;

/** What only a ComputationGraph has. */
final class GraphCases {
    static final Data TWO_BY_TWO = Data.named("left", Data.normal(FEATURES)).and("right", Data.normal(2))
            .and("label", Data.oneHot(CLASSES)).and("value", Data.normal(2));

    private GraphCases() {}

    static List<Case> all() {
        return List.of(
                elementWise(ElementWiseVertex.Op.Add, "a", "b", "c"),
                elementWise(ElementWiseVertex.Op.Subtract, "b", "a"),
                elementWise(ElementWiseVertex.Op.Product, "a", "b", "c"),
                elementWise(ElementWiseVertex.Op.Average, "a", "b", "c"),
                elementWise(ElementWiseVertex.Op.Max, "a", "b", "c"),
                new Case("graph_two_inputs_two_outputs", TWO_BY_TWO, GraphCases::twoByTwo),
                new Case("graph_order", VECTORS, GraphCases::declaredBackwards),
                new Case("graph_preprocessor_vertex",
                        Data.of(Data.normal(CHANNELS * HEIGHT * WIDTH), Data.oneHot(CLASSES)), GraphCases::reshaping));
    }

    private static Case elementWise(ElementWiseVertex.Op op, String... branches) {
        return new Case("elementwise_" + op.name().toLowerCase(Locale.ROOT), VECTORS, () -> {
            GraphBuilder vertices = sgd().graphBuilder().addInputs("in").setInputTypes(VECTOR);
            for (String branch : branches) {
                vertices.addLayer(branch, dense(6).build(), "in");
            }
            return graph(vertices.addVertex("join", new ElementWiseVertex(op), branches)
                    .addLayer("out", classifier().build(), "join").setOutputs("out"));
        });
    }

    static Model twoByTwo() {
        return graph(nesterovs().l2(0.05).graphBuilder()
                .addInputs("left", "right").setInputTypes(VECTOR, InputType.feedForward(2))
                .addLayer("from_left", dense(4).build(), "left")
                .addLayer("from_right", dense(3).build(), "right")
                .addLayer("trunk", dense(6).build(), "from_right", "from_left")
                .addLayer("label", classifier().build(), "trunk")
                .addLayer("value", output(new LossMSE(), Activation.IDENTITY).nOut(2).build(), "trunk")
                .setOutputs("value", "label"));
    }

    /** Two layers have the same size, so reading them in JSON order would go unnoticed but for the values. */
    private static Model declaredBackwards() {
        return graph(adam().graphBuilder().addInputs("in").setInputTypes(VECTOR)
                .addLayer("out", classifier().build(), "merge")
                .addVertex("merge", new MergeVertex(), "deep", "shallow")
                .addLayer("deep", dense(2).build(), "first")
                .addLayer("shallow", dense(4).build(), "in")
                .addLayer("first", dense(4).build(), "in")
                .setOutputs("out"));
    }

    private static Model reshaping() {
        return graph(sgd().graphBuilder().addInputs("in")
                .addVertex("image",
                        new PreprocessorVertex(new FeedForwardToCnnPreProcessor(HEIGHT, WIDTH, CHANNELS)), "in")
                .addLayer("conv", conv(4).nIn(CHANNELS).stride(2, 3).build(), "image")
                .addVertex("flat", new PreprocessorVertex(new CnnToFeedForwardPreProcessor(3, 2, 4)), "conv")
                .addLayer("out", classifier().nIn(3 * 2 * 4).build(), "flat")
                .setOutputs("out"));
    }
}
