package crossckpt.oracle;

import java.util.ArrayList;
import java.util.List;
import java.util.Map;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.optimize.api.BaseTrainingListener;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.dataset.MultiDataSet;
import org.nd4j.linalg.dataset.api.preprocessor.DataNormalization;
import org.nd4j.linalg.dataset.api.preprocessor.MultiDataNormalization;
import org.nd4j.linalg.dataset.api.preprocessor.Normalizer;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.indexing.NDArrayIndex;

/** Feeds raw data to a network in batches of consecutive rows, through a normalizer if that is not null. */
public record Feed(Network network, Map<String, INDArray> data, int batchSize, Normalizer<?> normalizer) {
    public INDArray[] inferFirstBatch() {
        return network.infer(batch(0, false));
    }

    /**
     * Trains from row 0 and returns each step's score. As with fit(iterator), a short last batch is trained on and
     * the end of the data ends an epoch.
     */
    public double[] train(int steps) {
        List<Double> scores = new ArrayList<>();
        network.model().setListeners(new BaseTrainingListener() {
            @Override
            public void iterationDone(Model model, int iteration, int epoch) {
                scores.add(model.score());
            }
        });
        long row = 0;
        for (int step = 0; step < steps; step++) {
            network.fit(batch(row, true));
            row += batchSize;
            if (row >= rows()) {
                network.finishEpoch();
                row = 0;
            }
        }
        return scores.stream().mapToDouble(Double::doubleValue).toArray();
    }

    private long rows() {
        return array(network.inputs(), 0, "x").size(0);
    }

    private MultiDataSet batch(long row, boolean withLabels) {
        INDArray[] features = slices(network.inputs(), "x", row);
        INDArray[] labels = withLabels ? slices(network.outputs(), "y", row) : null;
        MultiDataSet batch = new MultiDataSet(features, labels, masks(network.inputs(), "x", row),
                withLabels ? masks(network.outputs(), "y", row) : null);
        // Normalizers work in place, on the copies made above.
        if (normalizer instanceof DataNormalization single) {
            single.transform(features[0]);
            if (withLabels && single.isFitLabel()) {
                single.transformLabel(labels[0]);
            }
        } else if (normalizer instanceof MultiDataNormalization multi) {
            multi.preProcess(new MultiDataSet(features, withLabels ? labels : slices(network.outputs(), "y", row)));
        }
        return batch;
    }

    /** The arrays named "x_mask", "y_mask" or after an input or output, or null if there are none. */
    private INDArray[] masks(List<String> names, String shortName, long row) {
        List<String> keys = names.stream().map(name -> name + "_mask").toList();
        boolean hasMasks = data.containsKey(shortName + "_mask") || data.keySet().containsAll(keys);
        return hasMasks ? slices(keys, shortName + "_mask", row) : null;
    }

    private INDArray[] slices(List<String> names, String shortName, long row) {
        INDArray[] slices = new INDArray[names.size()];
        for (int i = 0; i < slices.length; i++) {
            INDArray slice = array(names, i, shortName)
                    .get(NDArrayIndex.interval(row, Math.min(row + batchSize, rows()))).dup('c');
            slices[i] = slice.rank() == 1 ? Nd4j.expandDims(slice, 1) : slice;
        }
        return slices;
    }

    private INDArray array(List<String> names, int index, String shortName) {
        String key = names.size() == 1 && data.containsKey(shortName) ? shortName : names.get(index);
        if (!data.containsKey(key)) {
            throw new IllegalArgumentException("the data has no array '" + key + "', only " + data.keySet());
        }
        return data.get(key);
    }
}
