package crossckpt.oracle;

import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Adam;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.tracker.LinearTracker;
import ai.djl.training.tracker.PolynomialDecayTracker;
import ai.djl.training.tracker.Tracker;
import ai.djl.training.tracker.WarmUpTracker;

import com.google.gson.Gson;
import com.google.gson.JsonObject;

import java.lang.reflect.Constructor;

/** Builds losses, optimizers and trackers from their sidecar form. A missing setting takes DJL's default. */
final class Training {

    private final String kind;
    private final JsonObject settings;

    private Training(JsonObject json) {
        String name = json.get("class").getAsString();
        kind = name.substring(name.lastIndexOf('.') + 1);
        settings = json.has("settings") ? json.getAsJsonObject("settings") : new JsonObject();
    }

    static Loss loss(JsonObject json) {
        return new Training(json).loss();
    }

    static Optimizer optimizer(JsonObject json) {
        return new Training(json).optimizer();
    }

    private Loss loss() {
        switch (kind) {
            case "L2Loss":
                return Loss.l2Loss(kind, number("weight", 0.5f));
            case "L1Loss":
                return Loss.l1Loss(kind, number("weight", 1));
            case "HingeLoss":
                return Loss.hingeLoss(kind, integer("margin", 1), number("weight", 1));
            case "SigmoidBinaryCrossEntropyLoss":
                return Loss.sigmoidBinaryCrossEntropyLoss(kind, number("weight", 1), flag("fromSigmoid", false));
            case "SoftmaxCrossEntropyLoss":
                return Loss.softmaxCrossEntropyLoss(kind, number("weight", 1), integer("classAxis", -1),
                        flag("sparseLabel", true), flag("fromLogit", true));
            default:
                throw new IllegalArgumentException("The oracle cannot build the loss " + kind);
        }
    }

    private Optimizer optimizer() {
        Tracker rate = tracker("learningRateTracker");
        switch (kind) {
            case "Sgd":
                return common(Optimizer.sgd(), 0)
                        .setLearningRateTracker(rate)
                        .optMomentum(number("momentum", 0))
                        .build();
            case "Adam":
                return common(Adam.builder(), 0)
                        .optLearningRateTracker(rate)
                        .optBeta1(number("beta1", 0.9f))
                        .optBeta2(number("beta2", 0.999f))
                        .optEpsilon(number("epsilon", 1e-8f))
                        .build();
            case "AdamW":
                return adamW(rate);
            case "Nag":
                return common(Optimizer.nag(), 0)
                        .setLearningRateTracker(rate)
                        .setMomentum(number("momentum", 0.9f))
                        .build();
            case "Adagrad":
                return common(Optimizer.adagrad(), 0)
                        .optLearningRateTracker(rate)
                        .optEpsilon(number("epsilon", 1e-8f))
                        .build();
            case "RmsProp":
                return common(Optimizer.rmsprop(), 0)
                        .optLearningRateTracker(rate)
                        .optRho(number("rho", 0.9f))
                        .optMomentum(number("momentum", 0.9f))
                        .optEpsilon(number("epsilon", 1e-8f))
                        .optCentered(flag("centered", false))
                        .build();
            case "Adadelta":
                return common(Optimizer.adadelta(), 0)
                        .optRho(number("rho", 0.9f))
                        .optEpsilon(number("epsilon", 1e-8f))
                        .build();
            default:
                throw new IllegalArgumentException("The oracle cannot build the optimizer " + kind);
        }
    }

    /** By reflection, since releases before 0.21 lack the class. */
    @SuppressWarnings({"rawtypes", "unchecked"})
    private Optimizer adamW(Tracker rate) {
        try {
            Object builder = Class.forName("ai.djl.training.optimizer.AdamW").getMethod("builder").invoke(null);
            common((Optimizer.OptimizerBuilder) builder, 0.01f);
            Class<?> type = builder.getClass();
            Class<?> tracker = Class.forName("ai.djl.training.tracker.ParameterTracker");
            type.getMethod("optLearningRateTracker", tracker).invoke(builder, rate);
            type.getMethod("optBeta1", float.class).invoke(builder, number("beta1", 0.9f));
            type.getMethod("optBeta2", float.class).invoke(builder, number("beta2", 0.999f));
            type.getMethod("optEpsilon", float.class).invoke(builder, number("epsilon", 1e-8f));
            return (Optimizer) type.getMethod("build").invoke(builder);
        } catch (ReflectiveOperationException e) {
            throw new IllegalArgumentException("This release of DJL has no AdamW", e);
        }
    }

    private <B extends Optimizer.OptimizerBuilder<B>> B common(B builder, float defaultDecay) {
        return builder.setRescaleGrad(number("rescaleGrad", 1))
                .optClipGrad(number("clipGrad", -1))
                .optWeightDecays(number("weightDecays", defaultDecay));
    }

    private Tracker tracker(String key) {
        return settings.has(key) ? new Training(settings.getAsJsonObject(key)).tracker() : Tracker.fixed(0.001f);
    }

    private Tracker tracker() {
        float base = number("baseValue", 0);
        float factor = number("factor", 1);
        int maxUpdates = integer("maxUpdates", Integer.MAX_VALUE);
        switch (kind) {
            case "FixedTracker":
                return Tracker.fixed(settings.get("value").getAsFloat());
            case "FactorTracker":
                return Tracker.factor().setBaseValue(base).setFactor(factor).optMaxUpdates(maxUpdates).build();
            case "MultiFactorTracker":
                return Tracker.multiFactor()
                        .setBaseValue((float) (base / Math.pow(factor, integer("stepIndex", 0))))
                        .setSteps(new Gson().fromJson(settings.get("steps"), int[].class))
                        .optFactor(factor)
                        .build();
            case "CosineTracker":
                return Tracker.cosine()
                        .setBaseValue(base)
                        .optFinalValue(number("finalValue", 0.01f))
                        .setMaxUpdates(maxUpdates)
                        .build();
            case "LinearTracker":
                return builder(LinearTracker.Builder.class)
                        .setBaseValue(base)
                        .optSlope(number("slope", 0))
                        .optMaxUpdates(maxUpdates)
                        .build();
            case "PolynomialDecayTracker":
                return builder(PolynomialDecayTracker.Builder.class)
                        .setBaseValue(base)
                        .setEndLearningRate(number("endLearningRate", Float.NaN))
                        .setDecaySteps(integer("decaySteps", -1))
                        .optPower(number("power", 1))
                        .build();
            case "WarmUpTracker":
                return Tracker.warmUp()
                        .setMainTracker(tracker("mainTracker"))
                        .optWarmUpSteps(integer("warmUpSteps", 0))
                        .optWarmUpBeginValue(number("warmUpBeginValue", 0))
                        .optWarmUpMode(WarmUpTracker.Mode.valueOf(
                                settings.has("warmUpMode") ? settings.get("warmUpMode").getAsString() : "LINEAR"))
                        .build();
            default:
                throw new IllegalArgumentException("The oracle cannot build the tracker " + kind);
        }
    }

    /** Releases differ in whether these builders have a public constructor or a static method. */
    private static <B> B builder(Class<B> type) {
        try {
            Constructor<B> constructor = type.getDeclaredConstructor();
            constructor.setAccessible(true);
            return constructor.newInstance();
        } catch (ReflectiveOperationException e) {
            throw new IllegalStateException(e);
        }
    }

    private float number(String key, float fallback) {
        return settings.has(key) ? settings.get(key).getAsFloat() : fallback;
    }

    private int integer(String key, int fallback) {
        return settings.has(key) ? settings.get(key).getAsInt() : fallback;
    }

    private boolean flag(String key, boolean fallback) {
        return settings.has(key) ? settings.get(key).getAsBoolean() : fallback;
    }
}
