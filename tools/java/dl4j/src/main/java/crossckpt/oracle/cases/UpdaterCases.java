package crossckpt.oracle.cases;

import static crossckpt.oracle.cases.Parts.IMAGE;
import static crossckpt.oracle.cases.Parts.IMAGES;
import static crossckpt.oracle.cases.Parts.VECTOR;
import static crossckpt.oracle.cases.Parts.VECTORS;
import static crossckpt.oracle.cases.Parts.adam;
import static crossckpt.oracle.cases.Parts.classifier;
import static crossckpt.oracle.cases.Parts.conv;
import static crossckpt.oracle.cases.Parts.dense;
import static crossckpt.oracle.cases.Parts.mlp;
import static crossckpt.oracle.cases.Parts.nesterovs;
import static crossckpt.oracle.cases.Parts.settings;
import static crossckpt.oracle.cases.Parts.sgd;
import static crossckpt.oracle.cases.Parts.stack;

import java.util.List;
import java.util.Map;
import java.util.TreeMap;
import java.util.stream.Stream;
import org.deeplearning4j.nn.conf.GradientNormalization;
import org.deeplearning4j.nn.conf.NeuralNetConfiguration;
import org.nd4j.linalg.learning.config.AMSGrad;
import org.nd4j.linalg.learning.config.AdaDelta;
import org.nd4j.linalg.learning.config.AdaGrad;
import org.nd4j.linalg.learning.config.AdaMax;
import org.nd4j.linalg.learning.config.Adam;
import org.nd4j.linalg.learning.config.Nadam;
import org.nd4j.linalg.learning.config.Nesterovs;
import org.nd4j.linalg.learning.config.NoOp;
import org.nd4j.linalg.learning.config.RmsProp;
import org.nd4j.linalg.learning.config.Sgd;
import org.nd4j.linalg.schedule.CycleSchedule;
import org.nd4j.linalg.schedule.ExponentialSchedule;
import org.nd4j.linalg.schedule.FixedSchedule;
import org.nd4j.linalg.schedule.ISchedule;
import org.nd4j.linalg.schedule.InverseSchedule;
import org.nd4j.linalg.schedule.MapSchedule;
import org.nd4j.linalg.schedule.PolySchedule;
import org.nd4j.linalg.schedule.RampSchedule;
import org.nd4j.linalg.schedule.ScheduleType;
import org.nd4j.linalg.schedule.SigmoidSchedule;
import org.nd4j.linalg.schedule.StepSchedule;

/** What happens between the gradient and the new weight. Iterations 5 to 12 are the recorded ones. */
final class UpdaterCases {
    private UpdaterCases() {}

    static List<Case> all() {
        return Stream.of(regularization(), schedules(), rules(), gradientNormalization())
                .flatMap(List::stream).toList();
    }

    private static List<Case> regularization() {
        return List.of(
                mlpCase("l1_l2", adam().l1(0.01).l2(0.05)),
                mlpCase("l1_l2_bias", nesterovs().l1(0.01).l2(0.05).l1Bias(0.02).l2Bias(0.1)),
                // Set on a layer, the decay is listed once. Set on the network, it is listed, and applied, twice.
                new Case("weight_decay_per_layer", VECTORS, () -> stack(adam(), VECTOR,
                        dense(6).weightDecay(0.2, true).build(), classifier().weightDecay(0.01, false).build())),
                mlpCase("weight_decay_adam", adam().weightDecay(0.2, true)),
                mlpCase("weight_decay_adam_no_lr", adam().weightDecay(0.01, false)),
                mlpCase("weight_decay_nesterovs", nesterovs().weightDecay(0.2, true).weightDecayBias(0.1, true)),
                mlpCase("weight_decay_nesterovs_no_lr", nesterovs().weightDecay(0.01, false)),
                mlpCase("minibatch_false", settings(new Nesterovs(0.005, 0.9)).miniBatch(false).l2(0.05)));
    }

    private static List<Case> schedules() {
        ScheduleType iteration = ScheduleType.ITERATION;
        ISchedule byIteration = table(iteration, Map.of(0, 0.03, 3, 0.02, 8, 0.005, 11, 0.01));
        ISchedule byEpoch = table(ScheduleType.EPOCH, Map.of(0, 0.03, 2, 0.01, 3, 0.002));
        ISchedule momentum = table(iteration, Map.of(0, 0.5, 8, 0.9));
        return List.of(
                mlpCase("schedule_map_nesterovs", settings(new Nesterovs(byIteration, 0.9))),
                mlpCase("schedule_map_adam", settings(new Adam(byIteration))),
                mlpCase("schedule_map_epoch", settings(new Adam(byEpoch))).steps(16, 8),
                mlpCase("schedule_cycle", settings(new Sgd(new CycleSchedule(iteration, 0.02, 0.1, 9, 2, 0.5)))),
                mlpCase("schedule_fixed", settings(new Adam(new FixedSchedule(0.02)))),
                mlpCase("schedule_momentum", settings(new Nesterovs(0.02, momentum))),
                new Case("schedule_formulas", VECTORS, () -> stack(sgd(), VECTOR,
                        dense(6).updater(new Sgd(new ExponentialSchedule(iteration, 0.1, 0.9))).build(),
                        dense(4).updater(new Sgd(new InverseSchedule(iteration, 0.1, 0.2, 0.75))).build(),
                        dense(7).updater(new Sgd(new StepSchedule(iteration, 0.1, 0.5, 4))).build(),
                        dense(4).updater(new Sgd(new PolySchedule(iteration, 0.02, 2, 11))).build(),
                        classifier().updater(new Sgd(new SigmoidSchedule(iteration, 0.1, 0.5, 8))).build())));
    }

    /** Sorted, because the order of Map.of changes from one JVM to the next and ends up in the JSON. */
    private static ISchedule table(ScheduleType type, Map<Integer, Double> values) {
        return new MapSchedule(type, new TreeMap<>(values));
    }

    private static List<Case> rules() {
        return List.of(
                mlpCase("updater_amsgrad", settings(new AMSGrad(0.02, 0.8, 0.5, 1e-3))),
                mlpCase("updater_adamax", settings(new AdaMax(0.02, 0.8, 0.9, 1e-3))),
                mlpCase("updater_nadam", settings(new Nadam(0.01, 0.8, 0.9, 1e-3))),
                new Case("schedule_ramp", VECTORS, () -> mlp(settings(new Adam(new RampSchedule(
                        new FixedSchedule(0.02), 9))))).cannotBeRestored(),
                mlpCase("updater_adagrad", settings(new AdaGrad(0.05, 1e-2))),
                mlpCase("updater_adagrad_unsaved", settings(new AdaGrad(0.05, 1e-2))).withoutUpdater(),
                mlpCase("updater_adadelta", settings(new AdaDelta(0.8, 1e-3)).l2(0.05)),
                mlpCase("updater_adadelta_decay", settings(new AdaDelta(0.8, 1e-3)).weightDecay(0.01, false)),
                mlpCase("updater_rmsprop", settings(new RmsProp(0.01, 0.8, 1e-2))),
                mlpCase("updater_rmsprop_unsaved", settings(new RmsProp(0.01, 0.8, 1e-2))).withoutUpdater(),
                new Case("updater_per_layer", VECTORS, () -> stack(adam(), VECTOR,
                        dense(6).build(),
                        dense(4).updater(new Adam(0.02, 0.8, 0.99, 1e-3)).build(),
                        dense(7).updater(new Sgd(0.05)).build(),
                        classifier().updater(new Nesterovs(0.02, 0.8)).build())),
                new Case("updater_bias", IMAGES, () -> stack(adam().biasUpdater(new Nesterovs(0.02, 0.8)), IMAGE,
                        conv(3).stride(2, 2).build(), dense(4).build(), classifier().build())),
                new Case("updater_noop", VECTORS, () -> stack(adam(), VECTOR,
                        dense(6).build(), dense(4).updater(new NoOp()).build(), classifier().build())));
    }

    private static List<Case> gradientNormalization() {
        return List.of(
                normalized("renormalize_layer", GradientNormalization.RenormalizeL2PerLayer, 1),
                normalized("renormalize_param", GradientNormalization.RenormalizeL2PerParamType, 1),
                normalized("clip_value", GradientNormalization.ClipElementWiseAbsoluteValue, 0.1),
                normalized("clip_layer", GradientNormalization.ClipL2PerLayer, 0.7),
                normalized("clip_param", GradientNormalization.ClipL2PerParamType, 0.3));
    }

    /** With l2, which shows that the penalty is added after the normalization. */
    private static Case normalized(String name, GradientNormalization mode, double threshold) {
        return mlpCase("gradient_" + name,
                nesterovs().l2(0.05).gradientNormalization(mode).gradientNormalizationThreshold(threshold));
    }

    private static Case mlpCase(String name, NeuralNetConfiguration.Builder settings) {
        return new Case(name, VECTORS, () -> mlp(settings));
    }
}
