package crossckpt.oracle;

import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.Block;
import ai.djl.nn.Parameter;
import ai.djl.training.DefaultTrainingConfig;
import ai.djl.training.GradientCollector;
import ai.djl.training.ParameterStore;
import ai.djl.training.Trainer;
import ai.djl.training.TrainingConfig;
import ai.djl.util.Pair;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonObject;

import crossckpt.CrossCkpt;

import java.io.IOException;
import java.io.PrintWriter;
import java.io.StringWriter;
import java.nio.file.Path;
import java.nio.file.Paths;

/** One model and the actions to take on it, in order. The launcher documents each action. */
final class Job {

    private final JsonObject spec;
    private final Model model;
    private final JsonObject result = new JsonObject();
    private Trainer trainer;
    private NDList x;
    private NDList y;
    private long row;

    private Job(JsonObject spec, Model model) {
        this.spec = spec;
        this.model = model;
        for (String key : new String[] {"outputs", "losses", "weights", "printed", "saved", "notices", "errors"}) {
            result.add(key, new JsonArray());
        }
    }

    static JsonObject run(JsonObject spec) {
        Engine.getInstance().setRandomSeed(spec.get("seed").getAsInt());
        try (Model model = Model.newInstance("model")) {
            Job job = new Job(spec, model);
            job.runActions();
            return job.result;
        }
    }

    private void runActions() {
        try {
            model.setBlock(
                    spec.has("source")
                            ? (Block) SourceNetwork.call(path(spec, "source"), "build")
                            : Networks.build(spec.get("network").getAsString()));
            for (JsonElement action : spec.getAsJsonArray("actions")) {
                attempt(action.getAsJsonObject());
            }
        } catch (Exception e) {
            StringWriter trace = new StringWriter();
            e.printStackTrace(new PrintWriter(trace));
            result.addProperty("failure", trace.toString());
        } finally {
            if (trainer != null) {
                trainer.close();
            }
        }
    }

    private void attempt(JsonObject action) throws Exception {
        if (!action.has("must_fail")) {
            perform(action);
            return;
        }
        try {
            perform(action);
        } catch (Exception e) {
            record("errors").add(e.toString());
            return;
        }
        throw new IllegalStateException("This was expected to fail, and did not: " + action);
    }

    private void perform(JsonObject action) throws Exception {
        String name = action.get("do").getAsString();
        switch (name) {
            case "data":
                x = decoded(action.getAsJsonArray("x"));
                y = decoded(action.getAsJsonArray("y"));
                row = 0;
                break;
            case "initialize":
                trainer().initialize(x.stream()
                        .map(array -> new Shape(batchSize()).addAll(array.getShape().slice(1)))
                        .toArray(Shape[]::new));
                break;
            case "load":
                model.load(path(action, "folder"), action.get("name").getAsString());
                break;
            case "resume":
                resume(action);
                break;
            case "freeze":
                freeze(action.get("prefix").getAsString());
                break;
            case "train":
                train(action);
                break;
            case "end_epoch":
                trainer().notifyListeners(listener -> listener.onEpoch(trainer));
                break;
            case "predict":
                predict(action.has("rows") ? action.get("rows").getAsLong() : x.head().size(0));
                break;
            case "weights":
                weights();
                break;
            case "print":
                record("printed").add(model.getBlock().toString());
                break;
            case "save":
                save(action);
                break;
            default:
                throw new IllegalArgumentException("Unknown action " + name);
        }
    }

    private void resume(JsonObject action) throws Exception {
        CrossCkpt.Resume resume = CrossCkpt.from(path(action, "path")).onNotice(record("notices")::add);
        if (action.has("name")) {
            resume.name(action.get("name").getAsString());
        }
        if (action.has("input_shape")) {
            resume.inputShapes(JsonArrays.shape(action.getAsJsonArray("input_shape")));
        }
        if (action.get("fresh_optimizer").getAsBoolean()) {
            resume.freshOptimizer();
        }
        if (action.get("skip_probe").getAsBoolean()) {
            resume.skipProbe();
        }
        trainer = resume.resume(model, config());
    }

    private void freeze(String prefix) {
        for (Pair<String, Parameter> pair : model.getBlock().getParameters()) {
            if (pair.getKey().startsWith(prefix)) {
                pair.getValue().freeze(true);
            }
        }
    }

    /** The manual loop of DJL's tutorials, over consecutive rows. A short last batch is trained on. */
    private void train(JsonObject action) {
        if (action.has("first_row")) {
            row = action.get("first_row").getAsLong();
        }
        for (int step = action.get("steps").getAsInt(); step > 0; step--) {
            long end = Math.min(row + batchSize(), x.head().size(0));
            try (NDManager batch = trainer().getManager().newSubManager()) {
                try (GradientCollector collector = trainer.newGradientCollector()) {
                    NDList predictions = trainer.forward(rows(batch, x, row, end));
                    NDArray loss = trainer.getLoss().evaluate(rows(batch, y, row, end), predictions);
                    collector.backward(loss);
                    record("losses").add(Float.toString(loss.getFloat()));
                }
                trainer.step();
            }
            row = end % x.head().size(0);
        }
    }

    private void predict(long count) {
        try (NDManager batch = model.getNDManager().newSubManager()) {
            NDList inputs = rows(batch, x, 0, count);
            NDList outputs = model.getBlock().forward(new ParameterStore(batch, false), inputs, false);
            outputs.forEach(output -> record("outputs").add(JsonArrays.encode(output)));
        }
    }

    private void weights() {
        JsonObject weights = new JsonObject();
        for (Pair<String, Parameter> pair : model.getBlock().getParameters()) {
            weights.add(pair.getKey(), JsonArrays.encode(pair.getValue().getArray()));
        }
        record("weights").add(weights);
    }

    private void save(JsonObject action) throws IOException {
        Path folder = path(action, "folder");
        String name = action.get("name").getAsString();
        if (action.has("epoch")) {
            model.setProperty("Epoch", action.get("epoch").getAsString());
        }
        if (action.get("plain").getAsBoolean()) {
            model.save(folder, name);
            return;
        }
        try (NDManager batch = model.getNDManager().newSubManager()) {
            NDList probe = action.has("probe_rows") ? rows(batch, x, 0, action.get("probe_rows").getAsLong()) : null;
            record("saved").add(CrossCkpt.save(trainer(), folder, name, probe).toString());
        }
    }

    /** Made on first use and never initialized unasked, so that a job can repeat a user's mistakes. */
    private Trainer trainer() {
        if (trainer == null) {
            trainer = model.newTrainer(config());
        }
        return trainer;
    }

    private TrainingConfig config() {
        String method = spec.get("own_config").getAsString();
        if (!method.isEmpty()) {
            try {
                return (TrainingConfig) SourceNetwork.call(path(spec, "source"), method);
            } catch (IOException | ReflectiveOperationException e) {
                throw new IllegalStateException(e);
            }
        }
        return new DefaultTrainingConfig(Training.loss(spec.getAsJsonObject("loss")))
                .optOptimizer(Training.optimizer(spec.getAsJsonObject("optimizer")));
    }

    private NDList decoded(JsonArray arrays) {
        NDList list = new NDList();
        arrays.forEach(array -> list.add(JsonArrays.decode(model.getNDManager(), array.getAsJsonObject())));
        return list;
    }

    private static NDList rows(NDManager owner, NDList arrays, long start, long end) {
        NDList rows = new NDList();
        arrays.forEach(array -> rows.add(array.get("{}:{}", start, end).duplicate()));
        rows.attach(owner);
        return rows;
    }

    private long batchSize() {
        return spec.get("batch_size").getAsLong();
    }

    private JsonArray record(String key) {
        return result.getAsJsonArray(key);
    }

    private static Path path(JsonObject action, String key) {
        return Paths.get(action.get(key).getAsString());
    }
}
