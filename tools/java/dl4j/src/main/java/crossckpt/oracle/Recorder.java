package crossckpt.oracle;

import java.io.IOException;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.LinkedHashMap;
import java.util.Map;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;

/** Restores a zip, trains on, and records what DL4J computes. */
public final class Recorder {
    private Recorder() {}

    public record Recording(Map<String, INDArray> expected, Map<String, INDArray> slots) {
        public void write(Path folder) throws IOException {
            Files.createDirectories(folder);
            Npz.write(folder.resolve("expected.npz"), expected);
            Files.deleteIfExists(folder.resolve("slots.npz"));
            if (!slots.isEmpty()) {
                Npz.write(folder.resolve("slots.npz"), slots);
            }
        }
    }

    /** With no steps, only the output, the counters and the starting state are recorded. */
    public static Recording record(Path zip, Map<String, INDArray> data, int batchSize, int steps) throws IOException {
        Network network = Network.restore(zip);
        return record(new Feed(network, data, batchSize, ModelSerializer.restoreNormalizerFromFile(zip.toFile())), steps);
    }

    public static Recording record(Feed feed, int steps) {
        Network network = feed.network();
        Map<String, INDArray> expected = new LinkedHashMap<>();
        Map<String, INDArray> slots = new LinkedHashMap<>();

        expected.put("batch_size", Nd4j.scalar((long) feed.batchSize()));
        INDArray[] outputs = feed.inferFirstBatch();
        for (int i = 0; i < outputs.length; i++) {
            expected.put(outputs.length == 1 ? "output" : "output/" + network.outputs().get(i), outputs[i].dup('c'));
        }
        putAll(expected, "start/", network.parameters());
        try {
            putAll(slots, "start/", Slots.of(network));
        } catch (UnsupportedOperationException error) {
            // DL4J can run some wrappers for which it cannot make an updater.
            if (steps > 0) {
                throw error;
            }
        }
        if (steps > 0) {
            expected.put("losses", Nd4j.createFromArray(feed.train(steps)));
            putAll(expected, "final/", network.parameters());
            putAll(slots, "final/", Slots.of(network));
        }
        expected.put("iteration", Nd4j.scalar((long) network.iteration()));
        expected.put("epoch", Nd4j.scalar((long) network.epoch()));
        return new Recording(expected, slots);
    }

    private static void putAll(Map<String, INDArray> target, String prefix, Map<String, INDArray> arrays) {
        arrays.forEach((key, array) -> target.put(prefix + key, array));
    }
}
