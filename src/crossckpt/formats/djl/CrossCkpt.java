package crossckpt;

import ai.djl.Device;
import ai.djl.MalformedModelException;
import ai.djl.Model;
import ai.djl.engine.Engine;
import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDList;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;
import ai.djl.nn.AbstractBaseBlock;
import ai.djl.nn.AbstractBlock;
import ai.djl.nn.Block;
import ai.djl.nn.LambdaBlock;
import ai.djl.nn.ParallelBlock;
import ai.djl.nn.Parameter;
import ai.djl.nn.core.Linear;
import ai.djl.training.ParameterStore;
import ai.djl.training.Trainer;
import ai.djl.training.TrainingConfig;
import ai.djl.training.evaluator.Evaluator;
import ai.djl.training.initializer.Initializer;
import ai.djl.training.loss.Loss;
import ai.djl.training.optimizer.Optimizer;
import ai.djl.training.optimizer.Sgd;
import ai.djl.util.Pair;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonNull;
import com.google.gson.JsonObject;
import com.google.gson.JsonParser;
import com.google.gson.JsonPrimitive;

import java.io.BufferedInputStream;
import java.io.ByteArrayOutputStream;
import java.io.DataInputStream;
import java.io.EOFException;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.lang.reflect.Array;
import java.lang.reflect.Field;
import java.lang.reflect.Method;
import java.lang.reflect.Modifier;
import java.nio.Buffer;
import java.nio.ByteBuffer;
import java.nio.ByteOrder;
import java.nio.channels.FileChannel;
import java.nio.charset.StandardCharsets;
import java.nio.file.DirectoryStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.nio.file.StandardOpenOption;
import java.security.MessageDigest;
import java.security.NoSuchAlgorithmException;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Collection;
import java.util.Collections;
import java.util.Comparator;
import java.util.HashMap;
import java.util.IdentityHashMap;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Locale;
import java.util.Map;
import java.util.Random;
import java.util.Set;
import java.util.TreeMap;
import java.util.TreeSet;
import java.util.concurrent.ConcurrentHashMap;
import java.util.function.Consumer;
import java.util.function.Function;
import java.util.function.LongBinaryOperator;
import java.util.function.Supplier;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/**
 * Saves and resumes a DJL training run, optimizer included.
 *
 * <pre>
 * CrossCkpt.save(trainer, folder, "xorModel");
 *
 * model.setBlock(new Mlp(2, 1, new int[] {10, 10, 10}));
 * try (Trainer trainer = CrossCkpt.resume(model, config, folder, "xorModel")) { ... }
 * </pre>
 *
 * <p>{@code save} writes an ordinary {@code .params} file and, beside it, a sidecar with what that file lacks: the
 * network, the loss, the optimizer and a probe. crossckpt reads and writes the same sidecar.
 *
 * <p>Copy this file into your project and change its package if you like. It needs only DJL and Gson, which DJL brings.
 */
public final class CrossCkpt {

    private static final String FORMAT = "crossckpt-djl-sidecar";
    private static final String VERSION = "1";
    private static final Consumer<String> STDERR = message -> System.err.println("CrossCkpt: " + message);

    private CrossCkpt() {}

    /**
     * Saves the run as {@code name-NNNN.params} and its sidecar. Call it after {@code trainer.step()}.
     *
     * <p>The number is the model's {@code Epoch} property, raised if need be to one above the folder's highest. So no
     * checkpoint is ever replaced, and the last one saved is the one that is loaded.
     *
     * @return the {@code .params} file
     */
    public static Path save(Trainer trainer, Path folder, String name) throws IOException {
        return save(trainer, folder, name, null);
    }

    /** Saves the run with {@code probeInputs}, a small batch of real inputs, as the probe instead of made-up ones. */
    public static Path save(Trainer trainer, Path folder, String name, NDList probeInputs) throws IOException {
        Model model = trainer.getModel();
        String prefix = name == null || name.isEmpty() ? model.getName() : name;
        finishInitializing(trainer);
        // A model that trains on another device than it lives on is otherwise copied back only by Trainer.close.
        ((ParameterStore) Fields.get(trainer, "parameterStore")).sync();

        Files.createDirectories(folder);
        Path staging = Files.createTempDirectory(folder, ".crossckpt-");
        try {
            model.save(staging, prefix);
            Path staged = Disk.checkpoints(staging, prefix).lastEntry().getValue();
            Disk.flush(staged);
            Path stagedSidecar = staging.resolve("sidecar");
            describe(trainer, staged, probeInputs).write(stagedSidecar);

            Path params = Disk.nextCheckpoint(folder, prefix, model.getProperty("Epoch"));
            // The .params goes last: until it is there, a loader still finds the previous checkpoint, whole.
            Files.move(stagedSidecar, sidecarOf(params), StandardCopyOption.ATOMIC_MOVE);
            Files.move(staged, params, StandardCopyOption.ATOMIC_MOVE);
            Disk.flushFolder(folder);
            return params;
        } finally {
            // Model.save has pointed the model at the staging folder.
            Fields.set(model, "modelDir", folder.toAbsolutePath());
            Disk.deleteFolder(staging);
        }
    }

    /**
     * Loads the newest {@code name-NNNN.params} of a folder into the model's block, and returns a trainer that takes
     * the step the saved run would have taken next. It replaces {@code load}, {@code newTrainer} and {@code
     * initialize}.
     *
     * @throws MalformedModelException if the checkpoint is damaged or does not fit; the block is left as it was
     */
    public static Trainer resume(Model model, TrainingConfig config, Path folder, String name)
            throws IOException, MalformedModelException {
        return from(folder).name(name).resume(model, config);
    }

    /** Starts a resume with options, from a folder or from one {@code .params} file. */
    public static Resume from(Path fileOrFolder) {
        return new Resume(fileOrFolder);
    }

    /** Returns where the sidecar of a {@code .params} file is, or would be. */
    public static Path sidecarOf(Path params) {
        String stem = params.getFileName().toString().replaceFirst("\\.params$", "");
        return params.resolveSibling(stem + ".sidecar.safetensors");
    }

    /** After a plain {@code load} a block looks initialized but has no input names, and DJL cannot save it. */
    private static void finishInitializing(Trainer trainer) {
        Block block = trainer.getModel().getBlock();
        if (!block.isInitialized()) {
            throw new IllegalStateException("There is nothing to save yet: call trainer.initialize first.");
        }
        if (block instanceof AbstractBlock && ((List<?>) Fields.get(block, "inputNames")).isEmpty()) {
            Shape[] shapes = block.getInputShapes();
            if (block instanceof Linear) {
                shapes = new Shape[] {shapes[0].add((Long) Fields.get(block, "inputFeatures"))};
            }
            trainer.initialize(Shapes.concrete(shapes));
        }
    }

    private static Sidecar describe(Trainer trainer, Path params, NDList probeInputs) throws IOException {
        Model model = trainer.getModel();
        Sidecar sidecar = new Sidecar();
        JsonObject json = sidecar.description;
        json.addProperty("paramsSha256", Disk.sha256(params));
        json.addProperty("djlVersion", Engine.class.getPackage().getSpecificationVersion());
        json.addProperty("engine", trainer.getManager().getEngine().getEngineName());
        json.addProperty("engineVersion", trainer.getManager().getEngine().getVersion());
        json.addProperty("devices", trainer.getDevices().length);
        json.add("parameters", Network.parameters(model.getBlock()));

        Map<String, String> names = namesById(model.getBlock());
        json.add("network", new Network(model, sidecar).describe(model.getBlock(), ""));
        json.add("loss", new Settings(names).describe(trainer.getLoss()));
        json.add("optimizer", OptimizerState.describe(OptimizerState.optimizerOf(trainer), names, sidecar));
        json.add("probe", Probe.record(model, probeInputs, sidecar));
        return sidecar;
    }

    /** A parameter's id changes in every process. One that is used twice goes by its first name. */
    private static Map<String, String> namesById(Block block) {
        Map<String, String> names = new LinkedHashMap<>();
        for (Pair<String, Parameter> pair : block.getParameters()) {
            names.putIfAbsent(pair.getValue().getId(), pair.getKey());
        }
        return names;
    }

    /** The options of a resume. */
    public static final class Resume {

        private static final String START_FRESH =
                " To take the weights and start the optimizer afresh, use CrossCkpt.from(path).freshOptimizer().";

        private final Path source;
        private String name;
        private Shape[] inputShapes;
        private boolean freshOptimizer;
        private boolean skipProbe;
        private Consumer<String> notices = STDERR;

        private Resume(Path source) {
            this.source = source;
        }

        /** Sets the prefix to look for in a folder. The default is the model's name. */
        public Resume name(String name) {
            this.name = name;
            return this;
        }

        /** Sets the input shapes, batch axis included. The default is those that the file records. */
        public Resume inputShapes(Shape... inputShapes) {
            this.inputShapes = inputShapes.clone();
            return this;
        }

        /** Leaves the optimizer as the config has it. A sidecar that cannot be used is then no error. */
        public Resume freshOptimizer() {
            freshOptimizer = true;
            return this;
        }

        /** Accepts a block whose outputs differ from the saved ones, as after changing an activation on purpose. */
        public Resume skipProbe() {
            skipProbe = true;
            return this;
        }

        /** Sends notices, such as "the optimizer starts fresh", somewhere other than standard error. */
        public Resume onNotice(Consumer<String> notices) {
            this.notices = notices;
            return this;
        }

        /** Does what {@link CrossCkpt#resume} describes, with these options. */
        public Trainer resume(Model model, TrainingConfig config) throws IOException, MalformedModelException {
            Block block = model.getBlock();
            if (block == null) {
                throw new IllegalStateException("Call model.setBlock before resuming.");
            }
            Path params = findParams(name == null ? model.getName() : name);
            Header header = Header.read(params);
            Sidecar sidecar = openSidecar(params);
            boolean restore = sidecar != null && checkOptimizer(sidecar, config.getOptimizer());
            Shape[] shapes = Shapes.concrete(inputShapes == null ? header.inputShapes(block) : inputShapes);

            Rollback rollback = new Rollback(block);
            boolean done = false;
            try {
                Weights.load(model, header, shapes);
                Runnable restoreOptimizer = sidecar == null ? () -> {} : apply(sidecar, model, config, restore);

                header.properties.forEach(model::setProperty);
                model.setDataType(header.dataType);
                Fields.set(model, "modelDir", params.toAbsolutePath().getParent());
                // This clears the mark of an earlier load, for which newTrainer would unfreeze every parameter.
                model.setBlock(block);
                Trainer trainer = model.newTrainer(config);
                trainer.initialize(shapes);
                restoreOptimizer.run();
                OptimizerState.introduce(block, config.getOptimizer());
                if ((Integer) Fields.get(config.getOptimizer(), "numUpdate") > 0) {
                    // A new trainer throws if its first gradients happen to sum to zero. The saved one was past that.
                    Fields.set(trainer, "gradientsChecked", true);
                }
                done = true;
                return trainer;
            } finally {
                if (!done) {
                    rollback.restore();
                }
            }
        }

        private Path findParams(String prefix) throws IOException {
            if (Files.isRegularFile(source)) {
                return source;
            }
            if (!Files.isDirectory(source)) {
                throw new FileNotFoundException(source + " does not exist.");
            }
            TreeMap<Integer, Path> found = Disk.checkpoints(source, prefix);
            if (found.isEmpty()) {
                throw new FileNotFoundException("There is no " + prefix + "-NNNN.params in " + source + ".");
            }
            return found.lastEntry().getValue();
        }

        /** Returns null, after a notice, if the run has to go on without a sidecar. */
        private Sidecar openSidecar(Path params) throws IOException, MalformedModelException {
            Path file = sidecarOf(params);
            if (!Files.exists(file)) {
                notices.accept(params.getFileName() + " has no sidecar, so the optimizer starts fresh.");
                return null;
            }
            try {
                return Sidecar.read(file, Disk.sha256(params));
            } catch (MalformedModelException e) {
                if (!freshOptimizer) {
                    throw new MalformedModelException(e.getMessage() + START_FRESH, e);
                }
                notices.accept(e.getMessage() + " It is not used, and the optimizer starts fresh.");
                return null;
            }
        }

        /** Returns whether there is optimizer state to restore. */
        private boolean checkOptimizer(Sidecar sidecar, Optimizer optimizer) throws MalformedModelException {
            if (freshOptimizer) {
                notices.accept("The optimizer starts fresh, as asked.");
                return false;
            }
            if (Json.has(sidecar.description, "exactOptimizer") && OptimizerState.isGenerated(optimizer)) {
                // A file that crossckpt wrote has the state in this form too, and nothing to compare it with.
                sidecar.description.add("optimizer", sidecar.description.get("exactOptimizer"));
                sidecar.description.getAsJsonObject("optimizer").remove("class");
                sidecar.description.remove("loss");
                sidecar.optimizerClass = Settings.className(optimizer.getClass());
            }
            if (sidecar.optimizerClass == null && Json.has(sidecar.description, "exactOptimizer")) {
                throw new MalformedModelException(
                        "The run needs the optimizer of its generated class's config()." + START_FRESH);
            }
            if (sidecar.optimizerClass == null) {
                notices.accept(sidecar.file.getFileName() + " holds no optimizer, so the optimizer starts fresh.");
                return false;
            }
            String given = Settings.className(optimizer.getClass());
            if (!given.equals(sidecar.optimizerClass)) {
                throw new MalformedModelException("The run was saved with " + sidecar.optimizerClass
                        + ", but the training config has " + given + "." + START_FRESH);
            }
            if (!((Map<?, ?>) Fields.get(optimizer, "updateCounts")).isEmpty()) {
                // Its tracker may have moved on, and cannot be wound back.
                throw new IllegalStateException("This optimizer has already trained. Build a new config to resume.");
            }
            return true;
        }

        /** Checks the sidecar against the loaded block and restores the frozen flags. The optimizer is not touched. */
        private Runnable apply(Sidecar sidecar, Model model, TrainingConfig config, boolean restore)
                throws IOException, MalformedModelException {
            try {
                Map<String, Parameter> parameters = Network.restoreFrozen(sidecar, model.getBlock(), notices);
                if (!skipProbe) {
                    Probe.check(model, sidecar, notices);
                }
                if (!restore) {
                    return () -> {};
                }
                Settings settings = new Settings(namesById(model.getBlock()));
                List<String> changes = new ArrayList<>();
                JsonObject saved = sidecar.description;
                Settings.compare("loss", saved.get("loss"), settings.describe(config.getLossFunction()), changes);
                Settings.compare(
                        "optimizer", saved.get("optimizer"), settings.describe(config.getOptimizer()), changes);
                if (!changes.isEmpty()) {
                    notices.accept("The config differs from the saved run, and wins: " + String.join("; ", changes));
                }
                return OptimizerState.prepare(sidecar, config.getOptimizer(), parameters, model, notices);
            } catch (IllegalStateException | IllegalArgumentException | ClassCastException
                    | UnsupportedOperationException e) {
                throw Sidecar.damaged(sidecar.file, e);
            }
        }
    }

    /** What precedes the root block in a {@code .params} file. */
    private static final class Header {

        private static final int MAGIC = 0x444A4C40; // "DJL@"

        final Path file;
        final Map<String, String> properties = new LinkedHashMap<>();
        final List<Shape> shapes = new ArrayList<>();
        DataType dataType;

        private Header(Path file) {
            this.file = file;
        }

        static Header read(Path file) throws IOException, MalformedModelException {
            Header header = new Header(file);
            header.openAtBody().close();
            return header;
        }

        DataInputStream openAtBody() throws IOException, MalformedModelException {
            DataInputStream in = new DataInputStream(new BufferedInputStream(Files.newInputStream(file)));
            boolean done = false;
            try {
                parse(in);
                done = true;
                return in;
            } catch (EOFException | IllegalArgumentException | NegativeArraySizeException e) {
                throw new MalformedModelException(file + " has a damaged header." + Disk.earlierHint(file), e);
            } finally {
                if (!done) {
                    in.close();
                }
            }
        }

        private void parse(DataInputStream in) throws IOException, MalformedModelException {
            if (in.readInt() != MAGIC || in.readInt() != 1) {
                throw new MalformedModelException(file + " is not a DJL model file.");
            }
            in.readUTF();
            dataType = DataType.valueOf(in.readUTF());
            if (in.available() == 0) {
                throw new MalformedModelException(file + " holds no weights. It is what model.save leaves when it"
                        + " fails with \"key value size mismatch\", because trainer.initialize was not called after"
                        + " load." + Disk.earlierHint(file));
            }
            shapes.clear();
            for (int i = in.readInt(); i > 0; i--) {
                in.readUTF();
                shapes.add(Shape.decode(in));
            }
            for (int i = in.readInt(); i > 0; i--) {
                properties.put(in.readUTF(), in.readUTF());
            }
        }

        Shape[] inputShapes(Block root) throws IOException, MalformedModelException {
            if (root instanceof Linear && shapes.size() == 1) {
                // A root Linear leaves the feature axis out of the header. It follows the units in its own record.
                try (DataInputStream in = openAtBody()) {
                    if (in.available() > 17 && in.readByte() == 4) {
                        in.readLong();
                        return new Shape[] {shapes.get(0).add(in.readLong())};
                    }
                }
            }
            return shapes.toArray(new Shape[0]);
        }
    }

    /** Loads a block, with the checks that DJL leaves out. */
    private static final class Weights {

        static void load(Model model, Header header, Shape[] inputShapes) throws IOException, MalformedModelException {
            Block block = model.getBlock();
            String misfit = header.file + " does not fit the block: ";
            try (NDManager scratch = model.getNDManager().newSubManager();
                    DataInputStream in = header.openAtBody()) {
                Map<Parameter, NDArray> expected;
                try {
                    expected = placeholders(model, scratch, header.dataType, inputShapes);
                } catch (RuntimeException e) {
                    throw new MalformedModelException(
                            misfit + "the block rejects inputs of " + Arrays.toString(inputShapes) + ": " + e, e);
                }
                try {
                    block.loadParameters(model.getNDManager(), in);
                } catch (EOFException e) {
                    throw new MalformedModelException(
                            misfit + "it ends early. The block has more or other layers, or the file is cut short.", e);
                } catch (OutOfMemoryError e) {
                    // A block that reads another kind's record takes any four bytes for a length, and allocates it.
                    throw new MalformedModelException(misfit + "its layers are others, or memory is short.", e);
                } catch (IOException | MalformedModelException | RuntimeException e) {
                    throw new MalformedModelException(
                            misfit + "its layers are others, or it is damaged (" + e.getMessage() + ").", e);
                }
                List<String> problems = compare(block, expected);
                if (in.available() > 0) {
                    problems.add(in.available() + " bytes are left over, so the file has more layers than the block");
                }
                if (!problems.isEmpty()) {
                    throw new MalformedModelException(misfit + "\n  " + String.join("\n  ", problems));
                }
            }
        }

        /** Only initializing reveals the shapes that a block wants. Zeros leave the random generator alone. */
        private static Map<Parameter, NDArray> placeholders(
                Model model, NDManager scratch, DataType dataType, Shape[] inputShapes) {
            Block block = model.getBlock();
            Map<Parameter, Object> initializers = new IdentityHashMap<>();
            block.getParameters().values().forEach(p -> initializers.put(p, Fields.get(p, "initializer")));
            initializers.keySet().forEach(p -> p.setInitializer((unused, shape, type) -> scratch.zeros(shape, type)));
            block.initialize(model.getNDManager(), dataType, inputShapes);
            initializers.forEach((p, initializer) -> p.setInitializer((Initializer) initializer));

            Map<Parameter, NDArray> arrays = new IdentityHashMap<>();
            block.getParameters().values().forEach(p -> arrays.put(p, p.getArray()));
            return arrays;
        }

        private static List<String> compare(Block block, Map<Parameter, NDArray> expected) {
            List<String> problems = new ArrayList<>();
            for (Pair<String, Parameter> pair : block.getParameters()) {
                NDArray wanted = expected.get(pair.getValue());
                NDArray found = pair.getValue().getArray();
                if (found == wanted) {
                    problems.add(pair.getKey() + " has no values in the file");
                } else if (wanted != null && !found.getShape().equals(wanted.getShape())) {
                    problems.add(pair.getKey() + " is " + wanted.getShape() + " in the block and " + found.getShape()
                            + " in the file");
                }
            }
            return problems;
        }
    }

    /** Undoes a refused load, which has overwritten arrays and even settings such as a Linear's units. */
    private static final class Rollback {

        private final List<Runnable> steps = new ArrayList<>();

        Rollback(Block block) {
            visit(block);
        }

        private void visit(Block block) {
            remember(block);
            for (Parameter parameter : block.getDirectParameters().values()) {
                NDArray before = parameter.isInitialized() ? parameter.getArray() : null;
                steps.add(() -> {
                    if (parameter.isInitialized() && parameter.getArray() != before) {
                        parameter.getArray().close();
                    }
                });
                remember(parameter);
            }
            block.getChildren().values().forEach(this::visit);
        }

        private void remember(Object owner) {
            for (Field field : Fields.of(owner.getClass())) {
                if (!Modifier.isFinal(field.getModifiers())) {
                    Object value = Fields.read(field, owner);
                    steps.add(() -> Fields.write(field, owner, value));
                }
            }
        }

        void restore() {
            steps.forEach(Runnable::run);
        }
    }

    /** Describes the block tree. A function is opaque, so what it does to a sample is recorded instead. */
    private static final class Network {

        private static final long SMALL_SAMPLE = 1 << 12;
        private static final long LARGEST_SAMPLE = 1 << 18;

        private final Model model;
        private final Sidecar sidecar;
        private final Settings settings = new Settings(Collections.emptyMap());
        private int samples;

        Network(Model model, Sidecar sidecar) {
            this.model = model;
            this.sidecar = sidecar;
        }

        static JsonArray parameters(Block block) {
            JsonArray list = new JsonArray();
            Map<String, String> firstNames = namesById(block);
            for (Pair<String, Parameter> pair : block.getParameters()) {
                Parameter parameter = pair.getValue();
                JsonObject json = new JsonObject();
                json.addProperty("name", pair.getKey());
                json.add("shape", Shapes.toJson(parameter.getArray().getShape()));
                json.addProperty("type", String.valueOf(parameter.getType()));
                json.addProperty("frozen", !parameter.requiresGradient());
                if (!pair.getKey().equals(firstNames.get(parameter.getId()))) {
                    json.addProperty("sameAs", firstNames.get(parameter.getId()));
                }
                list.add(json);
            }
            return list;
        }

        /**
         * Returns the block's parameters by their names in the sidecar. They are paired by position, as in the
         * .params, because a full name changes with the class name of every block above it.
         */
        static Map<String, Parameter> restoreFrozen(Sidecar sidecar, Block block, Consumer<String> notices) {
            JsonArray saved = Json.required(sidecar.description, "parameters").getAsJsonArray();
            List<Parameter> parameters = block.getParameters().values();
            if (saved.size() != parameters.size()) {
                throw new IllegalArgumentException(
                        "it lists " + saved.size() + " parameters and the .params has " + parameters.size());
            }
            Map<String, Parameter> byName = new LinkedHashMap<>();
            List<String> thawed = new ArrayList<>();
            for (int i = 0; i < saved.size(); i++) {
                JsonObject json = saved.get(i).getAsJsonObject();
                String name = Json.required(json, "name").getAsString();
                Parameter parameter = parameters.get(i);
                if (byName.put(name, parameter) != null) {
                    throw new IllegalArgumentException("it lists " + name + " twice");
                }
                boolean statistic = parameter.getType() == Parameter.Type.RUNNING_MEAN
                        || parameter.getType() == Parameter.Type.RUNNING_VAR;
                if (statistic || !Json.has(json, "frozen")) {
                    continue;
                }
                boolean frozen = json.get("frozen").getAsBoolean();
                if (frozen == parameter.requiresGradient()) {
                    parameter.freeze(frozen);
                    if (!frozen) {
                        thawed.add(name);
                    }
                }
            }
            if (!thawed.isEmpty()) {
                notices.accept("The saved run was training " + String.join(", ", thawed)
                        + ", which the block had frozen. They train again; to change that, freeze after resuming.");
            }
            return byName;
        }

        JsonObject describe(Block block, String prefix) {
            JsonObject json = settings.describe(block);
            addKind(block, json);
            Shape[] shapes = block instanceof AbstractBaseBlock ? (Shape[]) Fields.get(block, "inputShapes") : null;
            json.add("inputShapes", shapes == null ? JsonNull.INSTANCE : Shapes.toJson(shapes));

            JsonArray parameters = new JsonArray();
            block.getDirectParameters().keys().forEach(key -> parameters.add(prefix + key));
            json.add("parameters", parameters);

            if (block instanceof LambdaBlock) {
                json.add("function", lambda((LambdaBlock) block, shapes));
            } else if (block instanceof ParallelBlock) {
                json.add("function", merge((ParallelBlock) block, shapes));
            }
            JsonArray children = new JsonArray();
            for (Pair<String, Block> child : block.getChildren()) {
                JsonObject described = describe(child.getValue(), prefix + child.getKey() + "_");
                described.addProperty("key", child.getKey());
                children.add(described);
            }
            json.add("children", children);
            return json;
        }

        /** The kind is the nearest class in ai.djl.nn: an Mlp is a SequentialBlock, unless it changes forward. */
        private static void addKind(Block block, JsonObject json) {
            boolean ownForward = false;
            Class<?> type = block.getClass();
            for (; type != null && !type.getName().startsWith("ai.djl.nn."); type = type.getSuperclass()) {
                for (Method method : type.getDeclaredMethods()) {
                    ownForward |= method.getName().equals("forward") || method.getName().equals("forwardInternal");
                }
            }
            json.addProperty("kind", type == null ? "Block" : type.getSimpleName());
            json.addProperty("ownForward", ownForward);
        }

        @SuppressWarnings("unchecked")
        private JsonObject lambda(LambdaBlock block, Shape[] shapes) {
            Function<NDList, NDList> function =
                    (Function<NDList, NDList>) Fields.get(block, "lambda");
            JsonObject json = settings.function(function);
            // LambdaBlock.singleton names a block after its function's class, which holds a memory address.
            json.addProperty("name", block.getName().contains("$$Lambda") ? "anonymous" : block.getName());
            addSample(json, shapes, Collections::singletonList, inputs -> function.apply(inputs.get(0)));
            return json;
        }

        @SuppressWarnings("unchecked")
        private JsonObject merge(ParallelBlock block, Shape[] shapes) {
            Function<List<NDList>, NDList> function =
                    (Function<List<NDList>, NDList>) Fields.get(block, "function");
            JsonObject json = settings.function(function);
            Function<Shape[], List<Shape[]>> branchShapes = inputs -> {
                List<Shape[]> outputs = new ArrayList<>();
                block.getChildren().values().forEach(child -> outputs.add(child.getOutputShapes(inputs)));
                return outputs;
            };
            addSample(json, shapes, branchShapes, function);
            return json;
        }

        /** Tries the true shapes if they are small, then reduced ones, then the true ones if they are not huge. */
        private void addSample(
                JsonObject json,
                Shape[] blockInputs,
                Function<Shape[], List<Shape[]>> argumentShapes,
                Function<List<NDList>, NDList> function) {
            if (blockInputs == null) {
                json.addProperty("sampleError", "the block was never initialized");
                return;
            }
            String error = "its inputs are too large";
            for (int attempt = 0; attempt < 3; attempt++) {
                try {
                    Shape[] inputs = Shapes.concrete(blockInputs);
                    List<Shape[]> shapes = argumentShapes.apply(attempt < 2 ? Shapes.forSample(inputs) : inputs);
                    boolean reduced = attempt == 1;
                    if (reduced) {
                        shapes = Shapes.reduced(shapes);
                    }
                    if (Shapes.largest(shapes) <= (attempt == 0 ? SMALL_SAMPLE : LARGEST_SAMPLE)) {
                        JsonObject sample = sample(shapes, function);
                        sample.addProperty("reduced", reduced);
                        json.add("sample", sample);
                        return;
                    }
                } catch (RuntimeException e) {
                    error = Json.firstLine(e);
                }
            }
            json.addProperty("sampleError", error);
        }

        private JsonObject sample(List<Shape[]> shapes, Function<List<NDList>, NDList> function) {
            // On the CPU, a function that dislikes made-up values throws. On a GPU it could kill the run's context.
            try (NDManager manager = model.getNDManager().newSubManager(Device.cpu())) {
                Random random = new Random(samples);
                List<NDList> arguments = new ArrayList<>();
                List<List<Tensor>> inputs = new ArrayList<>();
                for (Shape[] branch : shapes) {
                    NDList list = new NDList();
                    for (Shape shape : branch) {
                        list.add(manager.create(spread(random, (int) shape.size()), shape));
                    }
                    arguments.add(list);
                    // Copied now, since the function may work in place.
                    inputs.add(Tensor.copies(list));
                }
                List<Tensor> outputs = Tensor.copies(function.apply(arguments));

                String prefix = "sample/" + samples++;
                JsonArray names = new JsonArray();
                for (int i = 0; i < inputs.size(); i++) {
                    names.add(sidecar.addAll(prefix + "/input/" + i, inputs.get(i)));
                }
                JsonObject json = new JsonObject();
                json.add("inputs", names);
                json.add("outputs", sidecar.addAll(prefix + "/output", outputs));
                return json;
            }
        }

        /** Values across (-8, 8), dense near zero: enough to tell ReLU from ReLU6, and GELU from Swish. */
        private static float[] spread(Random random, int count) {
            float[] values = new float[count];
            for (int i = 0; i < count; i++) {
                double position = 2 * (i + random.nextDouble()) / count - 1;
                int other = random.nextInt(i + 1);
                values[i] = values[other];
                values[other] = (float) (8 * position * Math.abs(position));
            }
            return values;
        }
    }

    /** The whole model's outputs, in inference mode, for recorded inputs. */
    private static final class Probe {

        private static final double NOTICE_ABOVE = 1e-4;
        // Wide enough for a move between a CPU and a GPU that multiplies in reduced precision.
        private static final double REFUSE_ABOVE = 1e-2;

        static JsonElement record(Model model, NDList given, Sidecar sidecar) {
            if (given != null) {
                return record(model, Tensor.copies(given), sidecar);
            }
            String error = null;
            for (Supplier<List<Tensor>> inputs : madeUpInputs(model)) {
                try {
                    return record(model, inputs.get(), sidecar);
                } catch (RuntimeException e) {
                    error = Json.firstLine(e);
                }
            }
            STDERR.accept("No probe is saved: the model rejects made-up inputs (" + error + "). Pass real ones.");
            return JsonNull.INSTANCE;
        }

        private static JsonElement record(Model model, List<Tensor> inputs, Sidecar sidecar) {
            List<Tensor> outputs = forward(model, inputs);
            if (distance(outputs, forward(model, inputs)) > NOTICE_ABOVE) {
                STDERR.accept("No probe is saved: the model's outputs are random even in inference mode.");
                return JsonNull.INSTANCE;
            }
            JsonObject json = new JsonObject();
            json.add("inputs", sidecar.addAll("probe/input", inputs));
            json.add("outputs", sidecar.addAll("probe/output", outputs));
            return json;
        }

        /** Candidates, best first: a batch of two, then the recorded batch; indices, if there is an embedding. */
        private static List<Supplier<List<Tensor>>> madeUpInputs(Model model) {
            Block block = model.getBlock();
            int rows = (int) block.getParameters().values().stream()
                    .filter(parameter -> parameter.getName().equals("embedding"))
                    .mapToLong(parameter -> parameter.getArray().getShape().get(0))
                    .min()
                    .orElse(0);
            List<Supplier<List<Tensor>>> candidates = new ArrayList<>();
            for (boolean pair : new boolean[] {true, false}) {
                Supplier<Shape[]> shapes = () -> {
                    Shape[] recorded = Shapes.concrete(block.getInputShapes());
                    return pair ? Shapes.withBatch(recorded, 2) : recorded;
                };
                if (rows > 0) {
                    candidates.add(() -> madeUp(model, shapes.get(), DataType.INT64, rows));
                }
                candidates.add(() -> madeUp(model, shapes.get(), model.getDataType(), rows));
            }
            return candidates;
        }

        private static List<Tensor> madeUp(Model model, Shape[] shapes, DataType dataType, int rows) {
            Random random = new Random(0);
            try (NDManager manager = model.getNDManager().newSubManager()) {
                NDList list = new NDList();
                for (Shape shape : shapes) {
                    float[] values = new float[Math.toIntExact(shape.size())];
                    for (int i = 0; i < values.length; i++) {
                        values[i] = rows > 0 ? random.nextInt(rows) : (float) random.nextGaussian();
                    }
                    list.add(manager.create(values, shape).toType(dataType, false));
                }
                return Tensor.copies(list);
            }
        }

        static void check(Model model, Sidecar sidecar, Consumer<String> notices)
                throws IOException, MalformedModelException {
            if (!Json.has(sidecar.description, "probe")) {
                return;
            }
            JsonObject probe = sidecar.description.getAsJsonObject("probe");
            List<Tensor> inputs = sidecar.readAll(Json.required(probe, "inputs"));
            List<Tensor> expected = sidecar.readAll(Json.required(probe, "outputs"));
            String advice = " If the change is meant, use CrossCkpt.from(path).skipProbe().";
            double distance;
            try {
                distance = distance(expected, forward(model, inputs));
            } catch (RuntimeException e) {
                throw new MalformedModelException(
                        "The block rejects the saved probe's inputs (" + Json.firstLine(e) + ")." + advice, e);
            }
            String off = String.format(Locale.ROOT, "differ from the saved ones by %.2g of their size.", distance);
            if (distance > REFUSE_ABOVE) {
                throw new MalformedModelException("The weights fit, but the block's outputs " + off
                        + " Compare activations, strides, padding and pooling with the saved network." + advice);
            }
            if (distance > NOTICE_ABOVE) {
                notices.accept("The block's outputs " + off);
            }
        }

        private static List<Tensor> forward(Model model, List<Tensor> inputs) {
            try (NDManager manager = model.getNDManager().newSubManager()) {
                NDList list = new NDList();
                inputs.forEach(tensor -> list.add(tensor.toArray(manager)));
                return Tensor.copies(model.getBlock().forward(new ParameterStore(manager, false), list, false));
            }
        }

        /** The largest, over the outputs, of max|found - expected| / max|expected|. */
        private static double distance(List<Tensor> expected, List<Tensor> found) {
            if (expected.size() != found.size()) {
                return Double.POSITIVE_INFINITY;
            }
            double worst = 0;
            for (int i = 0; i < expected.size(); i++) {
                if (!expected.get(i).shape.equals(found.get(i).shape)) {
                    return Double.POSITIVE_INFINITY;
                }
                double[] left = expected.get(i).toDoubles();
                double[] right = found.get(i).toDoubles();
                double scale = Arrays.stream(left).filter(Double::isFinite).map(Math::abs).max().orElse(0);
                for (int j = 0; j < left.length; j++) {
                    if (Double.compare(left[j], right[j]) != 0) {
                        double error = Math.abs(left[j] - right[j]) / Math.max(scale, 1e-6);
                        worst = Math.max(worst, Double.isNaN(error) ? Double.POSITIVE_INFINITY : error);
                    }
                }
            }
            return worst;
        }
    }

    /** The optimizer's slots and counts, which DJL keeps in private maps keyed by parameter id. */
    private static final class OptimizerState {

        private static final String SLOT_TYPE =
                "java.util.Map<java.lang.String, java.util.Map<ai.djl.Device, ai.djl.ndarray.NDArray>>";

        static Optimizer optimizerOf(Trainer trainer) {
            Object server = Fields.get(Fields.get(trainer, "parameterStore"), "parameterServer");
            // MXNet's parameter server keeps it one level down.
            Object holder = Fields.has(server, "optimizer") ? server : Fields.get(server, "callback");
            return (Optimizer) Fields.get(holder, "optimizer");
        }

        static boolean isGenerated(Optimizer optimizer) {
            return optimizer instanceof Consumer && optimizer.getClass().getSimpleName().equals("ExactOptimizer");
        }

        /** An optimizer that crossckpt generated knows the parameters by their position in the block. */
        @SuppressWarnings("unchecked")
        static void introduce(Block block, Optimizer optimizer) {
            if (isGenerated(optimizer)) {
                ((Consumer<Block>) optimizer).accept(block);
            }
        }

        static boolean isSlot(Field field) {
            return field.getGenericType().getTypeName().equals(SLOT_TYPE);
        }

        @SuppressWarnings("unchecked")
        private static Map<String, Map<String, Map<Device, NDArray>>> slots(Optimizer optimizer) {
            Map<String, Map<String, Map<Device, NDArray>>> slots = new TreeMap<>();
            for (Field field : Fields.of(optimizer.getClass())) {
                if (isSlot(field) && Fields.read(field, optimizer) != null) {
                    slots.put(field.getName(), (Map<String, Map<Device, NDArray>>) Fields.read(field, optimizer));
                }
            }
            return slots;
        }

        @SuppressWarnings("unchecked")
        private static Map<String, Integer> counts(Optimizer optimizer) {
            return (Map<String, Integer>) Fields.get(optimizer, "updateCounts");
        }

        static JsonObject describe(Optimizer optimizer, Map<String, String> namesById, Sidecar sidecar) {
            if (!optimizer.getClass().getName().startsWith("ai.djl.") && !isGenerated(optimizer)) {
                STDERR.accept(optimizer.getClass().getName() + " is not one of DJL's optimizers. Of its state, only"
                        + " fields of type Map<String, Map<Device, NDArray>> are saved.");
            }
            Map<String, Map<String, Map<Device, NDArray>>> slots = slots(optimizer);
            JsonObject counts = new JsonObject();
            JsonObject state = new JsonObject();
            namesById.forEach((id, name) -> {
                if (counts(optimizer).containsKey(id)) {
                    counts.addProperty(name, counts(optimizer).get(id));
                }
                JsonObject own = new JsonObject();
                slots.forEach((slot, byId) -> {
                    if (byId.containsKey(id)) {
                        // Every device holds the same values.
                        NDArray array = byId.get(id).values().iterator().next();
                        own.addProperty(slot, sidecar.add("optimizer/" + name + "/" + slot, Tensor.view(array)));
                    }
                });
                if (own.size() > 0) {
                    state.add(name, own);
                }
            });
            JsonObject json = new Settings(namesById).describe(optimizer);
            json.addProperty("numUpdate", (Integer) Fields.get(optimizer, "numUpdate"));
            json.addProperty("beginNumUpdate", (Integer) Fields.get(optimizer, "beginNumUpdate"));
            json.add("updateCounts", counts);
            json.add("state", state);
            return json;
        }

        /** Reads and checks everything, and returns the step that changes the optimizer, which cannot fail. */
        static Runnable prepare(
                Sidecar sidecar,
                Optimizer optimizer,
                Map<String, Parameter> parameters,
                Model model,
                Consumer<String> notices)
                throws IOException {
            JsonObject json = sidecar.description.getAsJsonObject("optimizer");
            int numUpdate = Json.count(Json.required(json, "numUpdate"));
            int begin = Json.has(json, "beginNumUpdate") ? Json.count(json.get("beginNumUpdate")) : 0;
            Map<String, Integer> counts = new HashMap<>();
            if (Json.has(json, "updateCounts")) {
                for (Map.Entry<String, JsonElement> entry : Json.entries(json, "updateCounts")) {
                    counts.put(named(parameters, entry.getKey()).getId(), Json.count(entry.getValue()));
                }
            } else {
                parameters.values().forEach(parameter -> counts.put(parameter.getId(), numUpdate));
            }

            String savedEngine = Json.required(sidecar.description, "engine").getAsString();
            String engine = model.getNDManager().getEngine().getEngineName();
            // MXNet stores the step that it adds, PyTorch the one that it subtracts.
            boolean negate = optimizer instanceof Sgd && savedEngine.equals("MXNet") != engine.equals("MXNet");
            if (!savedEngine.equals(engine)) {
                notices.accept("The run moves from " + savedEngine + " to " + engine
                        + ". They clip gradients and update running variances differently.");
            }

            Map<String, Map<String, Map<Device, NDArray>>> slots = slots(optimizer);
            // DJL would fill a missing slot with zeros, and Adam's mean over a zero variance is a huge step.
            Set<String> slotsInUse = new TreeSet<>();
            for (Map.Entry<String, JsonElement> entry : Json.entries(json, "state")) {
                slotsInUse.addAll(entry.getValue().getAsJsonObject().keySet());
            }
            List<Runnable> steps = new ArrayList<>();
            for (Map.Entry<String, JsonElement> entry : Json.entries(json, "state")) {
                Parameter parameter = named(parameters, entry.getKey());
                for (String slot : slotsInUse) {
                    // A generated optimizer may have another rule, and so other slots, for each parameter.
                    if (!entry.getValue().getAsJsonObject().has(slot) && !isGenerated(optimizer)) {
                        throw new IllegalArgumentException(entry.getKey() + " lacks " + slot);
                    }
                }
                for (Map.Entry<String, JsonElement> slot : entry.getValue().getAsJsonObject().entrySet()) {
                    Map<String, Map<Device, NDArray>> target = slots.get(slot.getKey());
                    if (target == null) {
                        throw new IllegalArgumentException("the optimizer has no state called " + slot.getKey());
                    }
                    Tensor tensor = sidecar.read(slot.getValue().getAsString());
                    NDArray weight = parameter.getArray();
                    if (!tensor.shape.equals(weight.getShape()) || tensor.dataType != weight.getDataType()) {
                        throw new IllegalArgumentException(slot.getKey() + " of " + entry.getKey() + " is "
                                + tensor.dataType + " " + tensor.shape + ", and the parameter is "
                                + weight.getDataType() + " " + weight.getShape());
                    }
                    steps.add(() -> target.put(parameter.getId(), perDevice(tensor, model.getNDManager(), negate)));
                }
            }
            if (isGenerated(optimizer) && Json.has(json, "settings")) {
                int epochs = Json.count(Json.required(json.getAsJsonObject("settings"), "epochs"));
                steps.add(() -> Fields.set(optimizer, "epochs", epochs));
            }
            return () -> {
                steps.forEach(Runnable::run);
                counts(optimizer).putAll(counts);
                Fields.set(optimizer, "numUpdate", numUpdate);
                Fields.set(optimizer, "beginNumUpdate", begin);
            };
        }

        /** The optimizer copies this to any further device by itself. */
        private static Map<Device, NDArray> perDevice(Tensor tensor, NDManager manager, boolean negate) {
            NDArray array = tensor.toArray(manager);
            if (negate) {
                array.negi();
            }
            // As DJL does with its own state, which must outlive any one trainer.
            array.detach();
            return new ConcurrentHashMap<>(Collections.singletonMap(array.getDevice(), array));
        }

        private static Parameter named(Map<String, Parameter> parameters, String name) {
            if (!parameters.containsKey(name)) {
                throw new IllegalArgumentException("the optimizer names " + name + ", which is not a parameter");
            }
            return parameters.get(name);
        }
    }

    /** Turns the fields of a block, loss, optimizer or tracker into JSON, under DJL's own field names. */
    private static final class Settings {

        private static final int MAX_DEPTH = 8;
        private static final int MAX_LENGTH = 1024;
        private static final List<Class<?>> BOOKKEEPING =
                Arrays.asList(AbstractBaseBlock.class, AbstractBlock.class, LambdaBlock.class, ParallelBlock.class,
                        Evaluator.class, Loss.class);
        private static final List<String> COUNTERS = Arrays.asList("numUpdate", "beginNumUpdate", "updateCounts");

        private final Map<String, String> namesById;

        Settings(Map<String, String> namesById) {
            this.namesById = namesById;
        }

        /** A lambda's class name ends in an address; what comes before it is the class that defines the lambda. */
        static String className(Class<?> type) {
            return type.getName().replaceFirst("\\$\\$Lambda.*", "\\$\\$Lambda");
        }

        JsonObject describe(Object owner) {
            return describe(owner, 0);
        }

        private JsonObject describe(Object owner, int depth) {
            JsonObject settings = new JsonObject();
            for (Field field : Fields.of(owner.getClass())) {
                if (isSetting(field)) {
                    Object value = Fields.read(field, owner);
                    // In this field, a class that crossckpt generated says what it computes.
                    boolean record = field.getName().equals("crossckpt") && value instanceof String;
                    settings.add(field.getName(), record ? new JsonPrimitive((String) value) : value(value, depth + 1));
                }
            }
            JsonObject json = new JsonObject();
            json.addProperty("class", className(owner.getClass()));
            json.add("settings", settings);
            return json;
        }

        private static boolean isSetting(Field field) {
            Class<?> declarer = field.getDeclaringClass();
            return !BOOKKEEPING.contains(declarer)
                    && !(declarer == Optimizer.class && COUNTERS.contains(field.getName()))
                    && !OptimizerState.isSlot(field)
                    && !field.isSynthetic()
                    && field.getType() != Parameter.class
                    && !Block.class.isAssignableFrom(field.getType());
        }

        /** Where a function was written, and the values that it captured, in the order of their first use. */
        JsonObject function(Object function) {
            List<Field> fields = Fields.of(function.getClass());
            String name = className(function.getClass());
            if (name.equals(LambdaBlock.class.getName() + "$$Lambda") && fields.size() == 1) {
                return function(Fields.read(fields.get(0), function));
            }
            // arg$10 comes after arg$9.
            fields.sort(Comparator.comparingInt((Field f) -> f.getName().length()).thenComparing(Field::getName));
            JsonArray captured = new JsonArray();
            fields.forEach(field -> captured.add(value(Fields.read(field, function), 1)));
            JsonObject json = new JsonObject();
            json.addProperty("class", name);
            json.add("captured", captured);
            if (mentionsStopGradient(function.getClass())) {
                json.addProperty("mayStopGradient", true);
            }
            return json;
        }

        /**
         * A sample shows values only, and a backward pass here could disturb the trainer's own. But a class file names
         * every method that its lambdas call.
         */
        private static boolean mentionsStopGradient(Class<?> type) {
            String file = "/" + type.getName().replaceFirst("\\$\\$Lambda.*", "").replace('.', '/') + ".class";
            try (InputStream in = type.getResourceAsStream(file)) {
                ByteArrayOutputStream code = new ByteArrayOutputStream();
                byte[] chunk = new byte[8192];
                for (int count; in != null && (count = in.read(chunk)) > 0; ) {
                    code.write(chunk, 0, count);
                }
                return code.toString("ISO-8859-1").contains("stopGradient");
            } catch (IOException e) {
                return false;
            }
        }

        /** Text and foreign objects are recorded by class only: a checkpoint is shared, and they could be anything. */
        private JsonElement value(Object value, int depth) {
            if (value == null) {
                return JsonNull.INSTANCE;
            } else if (value instanceof Boolean) {
                return new JsonPrimitive((Boolean) value);
            } else if (value instanceof Number) {
                Number number = (Number) value;
                return Double.isFinite(number.doubleValue())
                        ? new JsonPrimitive(number)
                        : new JsonPrimitive(number.toString());
            } else if (value instanceof Enum) {
                return new JsonPrimitive(((Enum<?>) value).name());
            } else if (value instanceof Shape) {
                return Shapes.toJson((Shape) value);
            }
            JsonElement nested = depth < MAX_DEPTH ? nested(value, depth) : null;
            if (nested != null) {
                return nested;
            }
            JsonObject opaque = new JsonObject();
            opaque.addProperty("class", className(value.getClass()));
            return opaque;
        }

        private JsonElement nested(Object value, int depth) {
            Object array = value;
            if (value instanceof Collection && ((Collection<?>) value).size() <= MAX_LENGTH) {
                array = ((Collection<?>) value).toArray();
            } else if (value instanceof Pair) {
                array = new Object[] {((Pair<?, ?>) value).getKey(), ((Pair<?, ?>) value).getValue()};
            }
            if (array.getClass().isArray() && Array.getLength(array) <= MAX_LENGTH) {
                JsonArray json = new JsonArray();
                for (int i = 0; i < Array.getLength(array); i++) {
                    json.add(value(Array.get(array, i), depth + 1));
                }
                return json;
            }
            if (value instanceof Map && !namesById.isEmpty()
                    && namesById.keySet().containsAll(((Map<?, ?>) value).keySet())) {
                JsonObject json = new JsonObject();
                namesById.forEach((id, name) -> {
                    if (((Map<?, ?>) value).containsKey(id)) {
                        json.add(name, value(((Map<?, ?>) value).get(id), depth + 1));
                    }
                });
                return json;
            }
            boolean tracker = Arrays.stream(value.getClass().getInterfaces())
                    .anyMatch(type -> type.getName().startsWith("ai.djl.training.tracker."));
            return tracker || value instanceof Loss ? describe(value, depth) : null;
        }

        /** Lists each saved setting that the config has another value for. What only one side has is no change. */
        static void compare(String path, JsonElement saved, JsonElement given, List<String> changes) {
            if (saved == null || given == null || saved.isJsonNull()) {
                return;
            }
            if (saved.isJsonObject() && given.isJsonObject()) {
                JsonObject left = rewound(saved.getAsJsonObject());
                JsonObject right = rewound(given.getAsJsonObject());
                if (left.has("class") && !left.get("class").equals(right.get("class"))) {
                    changes.add(path + " was " + left.get("class") + " and is " + right.get("class"));
                    return;
                }
                for (Map.Entry<String, JsonElement> entry : left.entrySet()) {
                    String inner = entry.getKey().equals("settings") ? path : path + "." + entry.getKey();
                    compare(inner, entry.getValue(), right.get(entry.getKey()), changes);
                }
            } else if (saved.isJsonArray() && given.isJsonArray()
                    && saved.getAsJsonArray().size() == given.getAsJsonArray().size()) {
                for (int i = 0; i < saved.getAsJsonArray().size(); i++) {
                    compare(path + "[" + i + "]", saved.getAsJsonArray().get(i), given.getAsJsonArray().get(i),
                            changes);
                }
            } else if (!same(saved, given)) {
                changes.add(path + " was " + saved + " and is " + given);
            }
        }

        private static boolean same(JsonElement saved, JsonElement given) {
            if (Json.isNumber(saved) && Json.isNumber(given)) {
                return Math.abs(saved.getAsDouble() - given.getAsDouble()) <= 1e-6 * Math.abs(saved.getAsDouble());
            }
            return saved.equals(given);
        }

        /** MultiFactorTracker multiplies its own baseValue as it passes each step. A new one catches up by itself. */
        private static JsonObject rewound(JsonObject settings) {
            if (settings.has("crossckpt")) {
                // A generated class's count of epochs is state, and the rest follows from its record.
                JsonObject record = new JsonObject();
                record.add("crossckpt", settings.get("crossckpt"));
                return record;
            }
            if (!settings.has("stepIndex") || !settings.has("baseValue") || !settings.has("factor")) {
                return settings;
            }
            JsonObject copy = settings.deepCopy();
            double passed = Math.pow(copy.get("factor").getAsDouble(), copy.remove("stepIndex").getAsInt());
            copy.addProperty("baseValue", (float) (copy.get("baseValue").getAsDouble() / passed));
            return copy;
        }
    }

    /** The sidecar file: safetensors, with a JSON description in its metadata. */
    private static final class Sidecar {

        private static final long MAX_HEADER = 100_000_000;

        private final Map<String, Tensor> pending = new LinkedHashMap<>();
        JsonObject description = new JsonObject();
        String optimizerClass;
        Path file;
        private JsonObject header;
        private long dataStart;

        String add(String name, Tensor tensor) {
            pending.put(name, tensor);
            return name;
        }

        JsonArray addAll(String prefix, List<Tensor> tensors) {
            JsonArray names = new JsonArray();
            for (int i = 0; i < tensors.size(); i++) {
                names.add(add(prefix + "/" + i, tensors.get(i)));
            }
            return names;
        }

        void write(Path target) throws IOException {
            JsonObject metadata = new JsonObject();
            metadata.addProperty("format", FORMAT);
            metadata.addProperty("version", VERSION);
            metadata.addProperty("description", description.toString());
            JsonObject json = new JsonObject();
            json.add("__metadata__", metadata);

            // Widest first, so that every tensor is aligned for a reader that maps the file.
            List<String> names = new ArrayList<>(pending.keySet());
            names.sort(Comparator.comparingInt(name -> -pending.get(name).dataType.getNumOfBytes()));
            long offset = 0;
            for (String name : names) {
                Tensor tensor = pending.get(name);
                JsonArray offsets = new JsonArray();
                offsets.add(offset);
                offset += tensor.byteCount();
                offsets.add(offset);
                JsonObject entry = new JsonObject();
                entry.addProperty("dtype", Tensor.code(tensor.dataType));
                entry.add("shape", Shapes.toJson(tensor.shape));
                entry.add("data_offsets", offsets);
                json.add(name, entry);
            }

            byte[] text = json.toString().getBytes(StandardCharsets.UTF_8);
            byte[] head = new byte[8 + (text.length + 7) / 8 * 8];
            Arrays.fill(head, (byte) ' ');
            ByteBuffer.wrap(head).order(ByteOrder.LITTLE_ENDIAN).putLong(head.length - 8).put(text);
            try (FileChannel out = FileChannel.open(target, StandardOpenOption.CREATE_NEW, StandardOpenOption.WRITE)) {
                Disk.write(out, ByteBuffer.wrap(head));
                for (String name : names) {
                    Disk.write(out, pending.get(name).bytes.get());
                }
                out.force(true);
            }
        }

        static Sidecar read(Path file, String paramsSha256) throws IOException, MalformedModelException {
            Sidecar sidecar = new Sidecar();
            sidecar.file = file;
            try {
                sidecar.readHeader();
                JsonObject metadata = Json.required(sidecar.header, "__metadata__").getAsJsonObject();
                if (!Json.required(metadata, "format").getAsString().equals(FORMAT)) {
                    throw new IllegalArgumentException("it is some other safetensors file");
                }
                String version = Json.required(metadata, "version").getAsString();
                if (!version.equals(VERSION)) {
                    throw new MalformedModelException(file + " has format version " + version
                            + ", and this CrossCkpt.java reads version " + VERSION + ". Get a newer one.");
                }
                JsonObject json = Json.parse(Json.required(metadata, "description").getAsString());
                if (!Json.required(json, "paramsSha256").getAsString().equals(paramsSha256)) {
                    throw new MalformedModelException(
                            file + " is stale: the .params beside it is not the one that it was saved with.");
                }
                if (Json.has(json, "optimizer")) {
                    sidecar.optimizerClass = Json.required(json.getAsJsonObject("optimizer"), "class").getAsString();
                }
                sidecar.description = json;
                return sidecar;
            } catch (EOFException | RuntimeException e) {
                throw damaged(file, e);
            }
        }

        static MalformedModelException damaged(Path file, Exception cause) {
            return new MalformedModelException(file + " is damaged: " + Json.firstLine(cause) + ".", cause);
        }

        private void readHeader() throws IOException {
            long size = Files.size(file);
            long length = ByteBuffer.wrap(Disk.read(file, 0, 8)).order(ByteOrder.LITTLE_ENDIAN).getLong();
            if (length < 2 || length > Math.min(MAX_HEADER, size - 8)) {
                throw new IllegalArgumentException("it does not start with a safetensors header");
            }
            header = Json.parse(new String(Disk.read(file, 8, (int) length), StandardCharsets.UTF_8));
            dataStart = 8 + length;
            long end = dataStart;
            for (Map.Entry<String, JsonElement> entry : header.entrySet()) {
                if (!entry.getKey().equals("__metadata__")) {
                    end = Math.max(end, dataStart + offset(entry.getValue().getAsJsonObject(), 1));
                }
            }
            if (end != size) {
                throw new IllegalArgumentException("it has " + size + " bytes and should have " + end);
            }
        }

        private static long offset(JsonObject entry, int index) {
            JsonArray offsets = Json.required(entry, "data_offsets").getAsJsonArray();
            if (offsets.size() != 2 || offsets.get(index).getAsLong() < 0) {
                throw new IllegalArgumentException("a tensor has the offsets " + offsets);
            }
            return offsets.get(index).getAsLong();
        }

        Tensor read(String name) throws IOException {
            JsonObject entry = Json.required(header, name).getAsJsonObject();
            DataType dataType = Tensor.dataType(Json.required(entry, "dtype").getAsString());
            Shape shape = Shapes.fromJson(Json.required(entry, "shape").getAsJsonArray());
            long length = offset(entry, 1) - offset(entry, 0);
            if (length != shape.size() * dataType.getNumOfBytes() || length < 0 || length > Integer.MAX_VALUE) {
                throw new IllegalArgumentException(name + " has " + length + " bytes for the shape " + shape);
            }
            byte[] bytes = Disk.read(file, dataStart + offset(entry, 0), (int) length);
            return new Tensor(dataType, shape, () -> ByteBuffer.wrap(bytes));
        }

        List<Tensor> readAll(JsonElement names) throws IOException {
            List<Tensor> tensors = new ArrayList<>();
            for (JsonElement name : names.getAsJsonArray()) {
                tensors.add(read(name.getAsString()));
            }
            return tensors;
        }
    }

    /** Raw values. Every platform that DJL's engines are built for is little-endian, as the sidecar is. */
    private static final class Tensor {

        // By name, because older releases lack some of these.
        private static final List<String> TYPES =
                Arrays.asList("FLOAT64", "FLOAT32", "FLOAT16", "BFLOAT16", "INT64", "INT32", "INT16", "INT8", "UINT8",
                        "BOOLEAN");
        private static final List<String> CODES =
                Arrays.asList("F64", "F32", "F16", "BF16", "I64", "I32", "I16", "I8", "U8", "BOOL");

        final DataType dataType;
        final Shape shape;
        final Supplier<ByteBuffer> bytes;

        Tensor(DataType dataType, Shape shape, Supplier<ByteBuffer> bytes) {
            code(dataType);
            this.dataType = dataType;
            this.shape = shape;
            this.bytes = bytes;
        }

        /** Fetches the values only when they are written, so that one large array is in memory at a time. */
        static Tensor view(NDArray array) {
            return new Tensor(array.getDataType(), array.getShape(), () -> {
                ByteBuffer buffer = array.toByteBuffer();
                ((Buffer) buffer).rewind(); // The cast keeps a build by a newer compiler running on Java 8.
                return buffer;
            });
        }

        static List<Tensor> copies(NDList arrays) {
            List<Tensor> tensors = new ArrayList<>();
            for (NDArray array : arrays) {
                Tensor view = view(array);
                byte[] bytes = new byte[Math.toIntExact(view.byteCount())];
                view.bytes.get().get(bytes);
                tensors.add(new Tensor(view.dataType, view.shape, () -> ByteBuffer.wrap(bytes)));
            }
            return tensors;
        }

        static String code(DataType dataType) {
            if (!TYPES.contains(dataType.name())) {
                throw new IllegalArgumentException("a sidecar cannot hold " + dataType + " values");
            }
            return CODES.get(TYPES.indexOf(dataType.name()));
        }

        static DataType dataType(String code) {
            if (!CODES.contains(code)) {
                throw new IllegalArgumentException("a tensor has the unknown type " + code);
            }
            return DataType.valueOf(TYPES.get(CODES.indexOf(code)));
        }

        long byteCount() {
            return shape.size() * dataType.getNumOfBytes();
        }

        NDArray toArray(NDManager manager) {
            ByteBuffer buffer = manager.allocateDirect(Math.toIntExact(byteCount()));
            buffer.put(bytes.get());
            ((Buffer) buffer).rewind();
            return manager.create(buffer, shape, dataType);
        }

        double[] toDoubles() {
            try (NDManager manager = NDManager.newBaseManager(Device.cpu())) {
                return toArray(manager).toType(DataType.FLOAT64, false).toDoubleArray();
            }
        }
    }

    private static final class Shapes {

        static JsonArray toJson(Shape shape) {
            JsonArray json = new JsonArray();
            Arrays.stream(shape.getShape()).forEach(size -> json.add(size));
            return json;
        }

        static JsonArray toJson(Shape[] shapes) {
            JsonArray json = new JsonArray();
            Arrays.stream(shapes).forEach(shape -> json.add(toJson(shape)));
            return json;
        }

        static Shape fromJson(JsonArray json) {
            long[] sizes = new long[json.size()];
            Arrays.setAll(sizes, axis -> Json.count(json.get(axis)));
            return new Shape(sizes);
        }

        /** Replaces each unknown size, -1, with 1. */
        static Shape[] concrete(Shape[] shapes) {
            return resized(shapes, (axis, size) -> size < 0 ? 1 : size);
        }

        static Shape[] withBatch(Shape[] shapes, long batch) {
            return resized(shapes, (axis, size) -> axis == 0 ? batch : size);
        }

        /** At least two rows and 32 values. Inputs that disagree on their first axis have no batch to change. */
        static Shape[] forSample(Shape[] shapes) {
            for (Shape shape : shapes) {
                if (shape.dimension() == 0 || shape.get(0) != shapes[0].get(0)) {
                    return shapes;
                }
            }
            long row = Math.max(1, shapes[0].slice(1).size());
            return withBatch(shapes, Math.max(2, (32 + row - 1) / row));
        }

        /** Few channels, and room for a pooling window; the caps differ so that swapped axes show. */
        static List<Shape[]> reduced(List<Shape[]> branches) {
            List<Shape[]> reduced = new ArrayList<>();
            for (Shape[] shapes : branches) {
                long channels = shapes[0].dimension() > 2 ? 3 : 32;
                reduced.add(resized(shapes, (axis, size) -> Math.min(size, axis == 1 ? channels : 10 + axis)));
            }
            return reduced;
        }

        static long largest(List<Shape[]> branches) {
            return branches.stream().flatMap(Arrays::stream).mapToLong(Shape::size).max().orElse(0);
        }

        private static Shape[] resized(Shape[] shapes, LongBinaryOperator resize) {
            Shape[] result = new Shape[shapes.length];
            for (int i = 0; i < shapes.length; i++) {
                long[] sizes = shapes[i].getShape().clone();
                Arrays.setAll(sizes, axis -> resize.applyAsLong(axis, sizes[axis]));
                result[i] = new Shape(sizes, shapes[i].getLayout());
            }
            return result;
        }
    }

    private static final class Json {

        static JsonObject parse(String text) {
            return JsonParser.parseString(text).getAsJsonObject();
        }

        static boolean has(JsonObject json, String key) {
            return json.has(key) && !json.get(key).isJsonNull();
        }

        static JsonElement required(JsonObject json, String key) {
            if (!has(json, key)) {
                throw new IllegalArgumentException("\"" + key + "\" is missing");
            }
            return json.get(key);
        }

        static Collection<Map.Entry<String, JsonElement>> entries(JsonObject json, String key) {
            return has(json, key) ? json.getAsJsonObject(key).entrySet() : Collections.emptySet();
        }

        static boolean isNumber(JsonElement json) {
            return json.isJsonPrimitive() && json.getAsJsonPrimitive().isNumber();
        }

        static int count(JsonElement json) {
            if (!isNumber(json) || json.getAsInt() < 0 || json.getAsInt() != json.getAsDouble()) {
                throw new IllegalArgumentException(json + " is not a count");
            }
            return json.getAsInt();
        }

        /** An engine's message goes on with a native stack trace. */
        static String firstLine(Exception e) {
            return e.getMessage() == null ? e.toString() : e.getMessage().split("\n", 2)[0];
        }
    }

    /** Reflection. DJL has no accessors for most of what a checkpoint needs. */
    private static final class Fields {

        /** The instance fields of a class and its ancestors, short of the JDK's own classes, which are closed. */
        static List<Field> of(Class<?> type) {
            List<Field> fields = new ArrayList<>();
            for (Class<?> c = type; c != null && !c.getName().startsWith("java."); c = c.getSuperclass()) {
                for (Field field : c.getDeclaredFields()) {
                    if (!Modifier.isStatic(field.getModifiers())) {
                        fields.add(field);
                    }
                }
            }
            return fields;
        }

        static boolean has(Object owner, String name) {
            return of(owner.getClass()).stream().anyMatch(field -> field.getName().equals(name));
        }

        /** Finds DJL's field of that name, not one with which a user's subclass hides it. */
        static Field find(Class<?> type, String name) {
            return of(type).stream()
                    .filter(field -> field.getName().equals(name))
                    .reduce((nearer, further) -> further)
                    .orElseThrow(() -> new UnsupportedOperationException("CrossCkpt does not know this DJL release: "
                            + type.getName() + " has no field " + name));
        }

        static Object get(Object owner, String name) {
            return read(find(owner.getClass(), name), owner);
        }

        static void set(Object owner, String name, Object value) {
            write(find(owner.getClass(), name), owner, value);
        }

        static Object read(Field field, Object owner) {
            try {
                field.setAccessible(true);
                return field.get(owner);
            } catch (IllegalAccessException e) {
                throw new IllegalStateException("Cannot read " + field, e);
            }
        }

        static void write(Field field, Object owner, Object value) {
            try {
                field.setAccessible(true);
                field.set(owner, value);
            } catch (IllegalAccessException e) {
                throw new IllegalStateException("Cannot write " + field, e);
            }
        }
    }

    private static final class Disk {

        private static final Pattern NUMBERED = Pattern.compile("(.*)-(\\d{4,9})\\.params");

        /** A folder's checkpoints by number. DJL itself sees only those of four digits. */
        static TreeMap<Integer, Path> checkpoints(Path folder, String prefix) throws IOException {
            TreeMap<Integer, Path> found = new TreeMap<>();
            try (DirectoryStream<Path> files = Files.newDirectoryStream(folder)) {
                for (Path file : files) {
                    Matcher matcher = NUMBERED.matcher(file.getFileName().toString());
                    if (matcher.matches() && matcher.group(1).equals(prefix)) {
                        found.put(Integer.parseInt(matcher.group(2)), file);
                    }
                }
            }
            return found;
        }

        static Path nextCheckpoint(Path folder, String prefix, String epoch) throws IOException {
            TreeMap<Integer, Path> existing = checkpoints(folder, prefix);
            int free = existing.isEmpty() ? 0 : existing.lastKey() + 1;
            int number = epoch == null ? free : Math.max(free, Integer.parseInt(epoch));
            return folder.resolve(String.format(Locale.ROOT, "%s-%04d.params", prefix, number));
        }

        static String earlierHint(Path file) throws IOException {
            Matcher matcher = NUMBERED.matcher(file.getFileName().toString());
            if (!matcher.matches()) {
                return "";
            }
            Map.Entry<Integer, Path> earlier = checkpoints(file.toAbsolutePath().getParent(), matcher.group(1))
                    .lowerEntry(Integer.parseInt(matcher.group(2)));
            return earlier == null ? "" : " Delete it to resume from " + earlier.getValue().getFileName() + ".";
        }

        static String sha256(Path file) throws IOException {
            MessageDigest digest;
            try {
                digest = MessageDigest.getInstance("SHA-256");
            } catch (NoSuchAlgorithmException e) {
                throw new AssertionError("Every Java platform has SHA-256", e);
            }
            try (InputStream in = Files.newInputStream(file)) {
                byte[] chunk = new byte[1 << 16];
                for (int count = in.read(chunk); count >= 0; count = in.read(chunk)) {
                    digest.update(chunk, 0, count);
                }
            }
            StringBuilder hex = new StringBuilder();
            for (byte b : digest.digest()) {
                hex.append(String.format("%02x", b));
            }
            return hex.toString();
        }

        static byte[] read(Path file, long position, int length) throws IOException {
            ByteBuffer buffer = ByteBuffer.allocate(length);
            try (FileChannel in = FileChannel.open(file)) {
                while (buffer.hasRemaining()) {
                    if (in.read(buffer, position + buffer.position()) < 0) {
                        throw new EOFException("it ends early");
                    }
                }
            }
            return buffer.array();
        }

        static void write(FileChannel out, ByteBuffer bytes) throws IOException {
            while (bytes.hasRemaining()) {
                out.write(bytes);
            }
        }

        static void flush(Path file) throws IOException {
            try (FileChannel channel = FileChannel.open(file, StandardOpenOption.WRITE)) {
                channel.force(true);
            }
        }

        static void flushFolder(Path folder) {
            try (FileChannel channel = FileChannel.open(folder)) {
                channel.force(true);
            } catch (IOException ignored) {
                // Windows cannot open a folder.
            }
        }

        static void deleteFolder(Path folder) throws IOException {
            try (DirectoryStream<Path> files = Files.newDirectoryStream(folder)) {
                for (Path file : files) {
                    Files.delete(file);
                }
            }
            Files.delete(folder);
        }
    }
}
