import java.io.BufferedReader;
import java.io.File;
import java.io.InputStreamReader;
import java.util.Arrays;
import java.util.List;
import java.util.function.Consumer;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.nn.graph.ComputationGraph;
import org.deeplearning4j.nn.multilayer.MultiLayerNetwork;
import org.deeplearning4j.util.ModelSerializer;
import org.nd4j.linalg.dataset.DataSet;
import org.nd4j.linalg.factory.Nd4j;

/** DL4J's side of the training benchmark, as sides.py describes it. The arguments are the folder and the batch size. */
public class Dl4jSide {
    public static void main(String[] arguments) throws Exception {
        File folder = new File(arguments[0]);
        Model model = restore(new File(folder, "start.zip"));
        Consumer<DataSet> fit =
                model instanceof ComputationGraph graph ? graph::fit : ((MultiLayerNetwork) model)::fit;
        DataSet data = new DataSet(
                Nd4j.createFromNpyFile(new File(folder, "x.npy")),
                Nd4j.createFromNpyFile(new File(folder, "dl4j-y.npy")));
        List<DataSet> batches = data.batchBy(Integer.parseInt(arguments[1]));
        // As DL4J's performance guide advises.
        Nd4j.getMemoryManager().togglePeriodicGc(false);

        BufferedReader input = new BufferedReader(new InputStreamReader(System.in));
        int taken = 0;
        for (String line = input.readLine(); line != null && !line.isEmpty(); line = input.readLine()) {
            double[] losses = new double[Integer.parseInt(line)];
            long start = System.nanoTime();
            for (int step = 0; step < losses.length; step++) {
                fit.accept(batches.get(taken++ % batches.size()));
                losses[step] = model.score();
            }
            double seconds = (System.nanoTime() - start) / 1e9;
            System.out.println("{\"seconds\": " + seconds + ", \"losses\": " + Arrays.toString(losses) + "}");
        }
        System.out.println("{}");
    }

    private static Model restore(File zip) throws Exception {
        try {
            return ModelSerializer.restoreMultiLayerNetwork(zip);
        } catch (RuntimeException notSequential) {
            return ModelSerializer.restoreComputationGraph(zip);
        }
    }
}
