package crossckpt.oracle;

import java.io.IOException;
import java.nio.file.Path;
import java.util.LinkedHashMap;
import java.util.List;
import java.util.Map;
import java.util.zip.ZipEntry;
import java.util.zip.ZipFile;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.nn.updater.BaseMultiLayerUpdater;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.api.MultiDataSet;
import org.nd4j.shade.jackson.databind.ObjectMapper;

/** One face for MultiLayerNetwork and ComputationGraph, which share no interface for training. */
public interface Network {
    Model model();

    List<String> inputs();

    List<String> outputs();

    INDArray[] infer(MultiDataSet batch);

    void fit(MultiDataSet batch);

    void finishEpoch();

    int iteration();

    int epoch();

    BaseMultiLayerUpdater<?> updater();

    /** Copies of the parameters, by DL4J's own keys. */
    default Map<String, INDArray> parameters() {
        Map<String, INDArray> copies = new LinkedHashMap<>();
        model().paramTable().forEach((key, view) -> copies.put(key, view.dup('c')));
        return copies;
    }

    static Network of(Model model) {
        return model instanceof ComputationGraph graph ? new Graph(graph) : new Stack((MultiLayerNetwork) model);
    }

    static Network restore(Path file) throws IOException {
        boolean isGraph;
        try (ZipFile zip = new ZipFile(file.toFile())) {
            ZipEntry configuration = zip.getEntry(ModelSerializer.CONFIGURATION_JSON);
            if (configuration == null) {
                throw new IOException(file + " has no " + ModelSerializer.CONFIGURATION_JSON);
            }
            isGraph = new ObjectMapper().readTree(zip.getInputStream(configuration)).has("vertices");
        }
        return of(isGraph
                ? ModelSerializer.restoreComputationGraph(file.toFile(), true)
                : ModelSerializer.restoreMultiLayerNetwork(file.toFile(), true));
    }

    record Stack(MultiLayerNetwork model) implements Network {
        public List<String> inputs() {
            return List.of("x");
        }

        public List<String> outputs() {
            return List.of("y");
        }

        public INDArray[] infer(MultiDataSet batch) {
            return new INDArray[] {model.output(batch.getFeatures(0), false, batch.getFeaturesMaskArray(0), null)};
        }

        public void fit(MultiDataSet batch) {
            model.fit(batch.getFeatures(0), batch.getLabels(0), batch.getFeaturesMaskArray(0),
                    batch.getLabelsMaskArray(0));
        }

        public void finishEpoch() {
            model.incrementEpochCount();
        }

        public int iteration() {
            return model.getIterationCount();
        }

        public int epoch() {
            return model.getEpochCount();
        }

        public BaseMultiLayerUpdater<?> updater() {
            return (BaseMultiLayerUpdater<?>) model.getUpdater();
        }
    }

    record Graph(ComputationGraph model) implements Network {
        public List<String> inputs() {
            return model.getConfiguration().getNetworkInputs();
        }

        public List<String> outputs() {
            return model.getConfiguration().getNetworkOutputs();
        }

        public INDArray[] infer(MultiDataSet batch) {
            return model.output(false, batch.getFeatures(), batch.getFeaturesMaskArrays());
        }

        public void fit(MultiDataSet batch) {
            model.fit(batch);
        }

        public void finishEpoch() {
            model.incrementEpochCount();
        }

        public int iteration() {
            return model.getIterationCount();
        }

        public int epoch() {
            return model.getEpochCount();
        }

        public BaseMultiLayerUpdater<?> updater() {
            return model.getUpdater();
        }
    }
}
