package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.FEATURES;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.ArrayList;
import java.util.List;
import java.util.stream.Stream;
import org.deeplearning4j.nn.conf.layers.Layer;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.activations.IActivation;
import org.nd4j.linalg.activations.impl.ActivationELU;
import org.nd4j.linalg.activations.impl.ActivationGELU;
import org.nd4j.linalg.activations.impl.ActivationLReLU;
import org.nd4j.linalg.activations.impl.ActivationReLU;

/** Activations, one to a layer. Those that DL4J defines in its own way get a case each. */
final class ActivationCases {
    private ActivationCases() {}

    static List<Case> all() {
        return List.of(
                chain("smooth", 2, Activation.SOFTPLUS, Activation.IDENTITY, Activation.SOFTSIGN, Activation.TANH,
                        Activation.SIGMOID),
                chain("relu", 4, Activation.RELU6, Activation.LEAKYRELU, Activation.RELU),
                chain("elu_selu", 2, Activation.ELU, Activation.SELU),
                chain("swish_mish", 2, Activation.SWISH, Activation.MISH),
                chain("hard", 4, Activation.HARDSIGMOID, Activation.HARDTANH),
                chain("softmax", 2, Activation.SOFTMAX),
                chain("gelu", 2, Activation.GELU),
                chain("cube", 0.5, Activation.CUBE),
                chain("rationaltanh", 2, Activation.RATIONALTANH),
                chain("rectifiedtanh", 2, Activation.RECTIFIEDTANH),
                chain("thresholdedrelu", 2, Activation.THRESHOLDEDRELU),
                chain("relu_threshold", 2, Stream.of(new ActivationReLU(null, 0.5, null))),
                chain("gelu_precise", 2, Stream.of(new ActivationGELU(true))),
                chain("leakyrelu_alpha", 2, Stream.of(new ActivationLReLU(0.3))),
                chain("elu_alpha", 2, Stream.of(new ActivationELU(0.5))));
    }

    private static Case chain(String name, double deviation, Activation... functions) {
        return chain(name, deviation, Stream.of(functions).map(Activation::getActivationFunction));
    }

    /** The deviation of the inputs is what takes the first layer past its bends. */
    private static Case chain(String name, double deviation, Stream<IActivation> functions) {
        List<Layer> layers = new ArrayList<>();
        functions.forEachOrdered(each -> layers.add(dense(layers.size() % 2 == 0 ? 6 : 4).activation(each).build()));
        layers.add(classifier().build());
        return new Case("activation_" + name, Data.of(Data.scaled(deviation, 0, FEATURES), Data.oneHot(CLASSES)),
                () -> stack(sgd(), VECTOR, layers.toArray(Layer[]::new)));
    }
}
