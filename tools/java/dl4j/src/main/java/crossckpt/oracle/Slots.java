package crossckpt.oracle;

import java.util.LinkedHashMap;
import java.util.Map;
import java.util.TreeMap;
import org.deeplearning4j.nn.updater.UpdaterBlock;
import org.nd4j.linalg.api.ndarray.INDArray;
import org.nd4j.linalg.factory.Nd4j;
import org.nd4j.linalg.indexing.NDArrayIndex;
import org.nd4j.linalg.learning.GradientUpdater;

/** Splits the updater state by parameter, using only DL4J's own blocks and views, so that it can check a reader. */
final class Slots {
    private Slots() {}

    /** The state by "parameter/slot", in each parameter's logical shape. */
    static Map<String, INDArray> of(Network network) {
        Map<String, INDArray> slots = new LinkedHashMap<>();
        INDArray flat = network.model().params();
        INDArray weights = flat.dup();
        // paramTable() holds views of the flat vector: a slot put there comes back cut and shaped like the weights.
        flatSlots(network).forEach((slot, values) -> {
            flat.assign(values.reshape(flat.shape()));
            network.parameters().forEach((key, value) -> {
                if (!value.isNaN().all()) {
                    slots.put(key + "/" + slot, value);
                }
            });
        });
        flat.assign(weights);
        return slots;
    }

    /** Each slot laid out like the flat parameter vector, with NaN where a parameter has no such slot. */
    private static Map<String, INDArray> flatSlots(Network network) {
        INDArray flat = network.model().params();
        Map<String, INDArray> slots = new TreeMap<>();
        for (UpdaterBlock block : network.updater().getUpdaterBlocks()) {
            GradientUpdater<?> rule = block.getGradientUpdater();
            rule.getState().forEach((slot, values) -> slots
                    .computeIfAbsent(slot, name -> Nd4j.create(flat.dataType(), flat.length()).assign(Double.NaN))
                    .get(NDArrayIndex.interval(block.getParamOffsetStart(), block.getParamOffsetEnd()))
                    .assign(values.reshape(values.length())));
        }
        return slots;
    }
}
