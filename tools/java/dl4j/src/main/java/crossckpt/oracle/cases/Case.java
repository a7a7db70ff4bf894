package crossckpt.oracle.cases;

import crossckpt.oracle.Feed;
import crossckpt.oracle.Network;
import crossckpt.oracle.Npz;
import crossckpt.oracle.Recorder;
import crossckpt.oracle.Recorder.Recording;
import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Arrays;
import java.util.Map;
import java.util.Random;
import java.util.function.Supplier;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.DataSet;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.linalg.dataset.api.preprocessor.DataNormalization;
import org.nd4j.linalg.dataset.api.preprocessor.MultiDataNormalization;
import org.nd4j.linalg.dataset.api.preprocessor.Normalizer;
import org.nd4j.linalg.factory.Nd4j;

/** A named network with its data: trained a little, saved, restored and recorded. */
public final class Case {
    /** How much of the run goes into the fixture. */
    enum Keep { MODEL, OUTPUT, TRAINING, HISTORY }

    private final String name;
    private final Supplier<Model> model;
    private final Data data;
    private int batchSize = 4;
    private int stepsBefore = 5;
    private int steps = 8;
    private boolean saveUpdater = true;
    private boolean resumesExactly = true;
    private boolean restores = true;
    private Normalizer<?> normalizer;
    private Keep keep = Keep.TRAINING;

    Case(String name, Data data, Supplier<Model> model) {
        this.name = name;
        this.data = data;
        this.model = model;
    }

    public String name() {
        return name;
    }

    Case batchSize(int rows) {
        batchSize = rows;
        return this;
    }

    Case steps(int beforeSaving, int afterSaving) {
        stepsBefore = beforeSaving;
        steps = afterSaving;
        return this;
    }

    Case withoutUpdater() {
        saveUpdater = false;
        return losesStateOnSaving();
    }

    /** For a run that DL4J itself continues differently once restored. The restored run is the one recorded. */
    Case losesStateOnSaving() {
        resumesExactly = false;
        return this;
    }

    /** For a zip that DL4J saves and cannot read. The unbroken run is the one recorded. */
    Case cannotBeRestored() {
        restores = false;
        return losesStateOnSaving();
    }

    Case normalizer(Normalizer<?> unfitted) {
        normalizer = unfitted;
        return this;
    }

    Case keep(Keep what) {
        keep = what;
        return this;
    }

    public void build(Path folder) throws IOException {
        Map<String, INDArray> arrays = data.generate(new Random(name.hashCode()), steps * batchSize);
        Network network = Network.of(model.get());
        if (normalizer instanceof DataNormalization single) {
            single.fit(new DataSet(arrays.get("x"), arrays.get("y")));
        } else if (normalizer instanceof MultiDataNormalization multi) {
            multi.fit(new MultiDataSet(network.inputs().stream().map(arrays::get).toArray(INDArray[]::new),
                    network.outputs().stream().map(arrays::get).toArray(INDArray[]::new)));
        }
        Feed feed = new Feed(network, arrays, batchSize, normalizer);
        double[] lossesBefore = feed.train(stepsBefore);

        Path zip = Files.createDirectories(folder).resolve("model.zip");
        ModelSerializer.writeModel(feed.network().model(), zip.toFile(), saveUpdater);
        if (normalizer != null) {
            ModelSerializer.addNormalizerToModel(zip.toFile(), normalizer);
        }
        if (keep == Keep.MODEL) {
            return;
        }

        Npz.write(folder.resolve("data.npz"), arrays);
        int recorded = keep == Keep.OUTPUT ? 0 : steps;
        Recording recording = restores ? Recorder.record(zip, arrays, batchSize, recorded) : Recorder.record(feed, recorded);
        if (keep == Keep.HISTORY) {
            double[] last = Arrays.copyOfRange(lossesBefore, stepsBefore - steps, stepsBefore);
            recording.expected().put("losses_before", Nd4j.createFromArray(last));
        }
        recording.write(folder);
        if (resumesExactly && keep != Keep.OUTPUT) {
            requireUnbroken(feed.train(steps), recording.expected().get("losses").toDoubleVector());
        }
    }

    /** Keeps a fixture from pinning, unnoticed, something that DL4J forgets on saving. */
    private void requireUnbroken(double[] unbroken, double[] restored) {
        if (!Arrays.equals(unbroken, restored)) {
            throw new IllegalStateException("%s: the unbroken run gives %s, but the restored one %s"
                    .formatted(name, Arrays.toString(unbroken), Arrays.toString(restored)));
        }
    }
}
