package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.CLASSES;
import static crossckpt.oracle.cases.Parts.CLASS_WEIGHTS;
import static crossckpt.oracle.cases.Parts.FEATURES;
import static crossckpt.oracle.cases.Parts.REGRESSION;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.output;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.deeplearning4j.nn.conf.layers.LossLayer;
import org.nd4j.linalg.activations.Activation;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.lossfunctions.ILossFunction;
import org.nd4j.linalg.lossfunctions.impl.LossBinaryXENT;
import org.nd4j.linalg.lossfunctions.impl.LossCosineProximity;
import org.nd4j.linalg.lossfunctions.impl.LossHinge;
import org.nd4j.linalg.lossfunctions.impl.LossKLD;
import org.nd4j.linalg.lossfunctions.impl.LossL1;
import org.nd4j.linalg.lossfunctions.impl.LossL2;
import org.nd4j.linalg.lossfunctions.impl.LossMAE;
import org.nd4j.linalg.lossfunctions.impl.LossMCXENT;
import org.nd4j.linalg.lossfunctions.impl.LossMSE;
import org.nd4j.linalg.lossfunctions.impl.LossMSLE;
import org.nd4j.linalg.lossfunctions.impl.LossNegativeLogLikelihood;
import org.nd4j.linalg.lossfunctions.impl.LossSparseMCXENT;
import org.nd4j.linalg.lossfunctions.impl.LossSquaredHinge;

/** Each loss, with its weights and after the activations that change its gradient. */
final class LossCases {
    private static final Data BITS = Data.of(Data.normal(FEATURES), Data.integers(2, CLASSES));
    private static final Data INDICES = Data.of(Data.normal(FEATURES), Data.integers(CLASSES, 1));
    private static final Data SIGNS = Data.of(Data.normal(FEATURES), Data.signs(CLASSES));
    private static final Data POSITIVE = Data.of(Data.normal(FEATURES), Data.uniform(0.125, 0.875, CLASSES));

    private LossCases() {}

    static List<Case> all() {
        INDArray weights = CLASS_WEIGHTS;
        return List.of(
                loss("mse", REGRESSION, new LossMSE(), Activation.IDENTITY),
                loss("mse_weights", REGRESSION, new LossMSE(weights), Activation.IDENTITY),
                loss("mse_tanh", REGRESSION, new LossMSE(), Activation.TANH),
                loss("mse_softmax", VECTORS, new LossMSE(), Activation.SOFTMAX),
                loss("l2", REGRESSION, new LossL2(), Activation.IDENTITY),
                loss("l1", REGRESSION, new LossL1(), Activation.IDENTITY),
                loss("mae", REGRESSION, new LossMAE(), Activation.IDENTITY),
                loss("mcxent", VECTORS, new LossMCXENT(), Activation.SOFTMAX),
                loss("mcxent_weights", VECTORS, new LossMCXENT(weights), Activation.SOFTMAX),
                loss("nll", VECTORS, new LossNegativeLogLikelihood(), Activation.SOFTMAX),
                loss("sparse_mcxent", INDICES, new LossSparseMCXENT(), Activation.SOFTMAX),
                new Case("masked_labels", REGRESSION.and("y_mask", Data.integers(2, 1)), () -> stack(sgd(), VECTOR,
                        dense(6).build(), output(new LossMSE(), Activation.IDENTITY).build())),
                loss("hinge", SIGNS, new LossHinge(), Activation.IDENTITY),
                loss("squared_hinge", SIGNS, new LossSquaredHinge(), Activation.IDENTITY),
                loss("kld", VECTORS, new LossKLD(), Activation.SOFTMAX),
                loss("kld_sigmoid", POSITIVE, new LossKLD(), Activation.SIGMOID),
                loss("cosine", REGRESSION, new LossCosineProximity(), Activation.TANH),
                loss("msle", POSITIVE, new LossMSLE(), Activation.SOFTPLUS),
                loss("xent", BITS, new LossBinaryXENT(), Activation.SIGMOID),
                loss("xent_weights", BITS, new LossBinaryXENT(weights), Activation.SIGMOID),
                // Logits around -12.5 straddle the clip at 1e-5. The upper clip is where float32 itself runs out.
                new Case("loss_xent_saturated", BITS, () -> stack(sgd(), VECTOR, dense(6).build(),
                        output(new LossBinaryXENT(), Activation.SIGMOID).biasInit(-12.5).build())),
                // A wide clip reaches both ends while the sigmoid is still precise.
                loss("xent_wide_clip", BITS, new LossBinaryXENT(0.35), Activation.SIGMOID),
                new Case("loss_mcxent_sigmoid", VECTORS, () -> stack(sgd()
                        .list(dense(6).build(), output(new LossMCXENT(), Activation.SIGMOID).build())
                        .setInputType(VECTOR).validateOutputLayerConfig(false))),
                new Case("loss_layer", VECTORS, () -> withLossLayer(sgd())),
                // Unlike OutputLayer, LossLayer divides its score by the batch size even then.
                new Case("loss_layer_minibatch_false", VECTORS, () -> withLossLayer(sgd().miniBatch(false))));
    }

    private static Case loss(String name, Data data, ILossFunction loss, Activation function) {
        return new Case("loss_" + name, data,
                () -> stack(sgd(), VECTOR, dense(6).build(), output(loss, function).build()));
    }

    private static Model withLossLayer(NeuralNetConfiguration.Builder settings) {
        return stack(settings, VECTOR, dense(6).build(), dense(CLASSES).activation(Activation.IDENTITY).build(),
                new LossLayer.Builder(new LossMCXENT()).activation(Activation.SOFTMAX).build());
    }
}
