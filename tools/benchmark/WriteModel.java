import java.io.File;
import java.nio.channels.FileChannel;
import java.nio.file.StandardOpenOption;
import org.deeplearning4j.nn.api.Model;
import org.deeplearning4j.util.ModelSerializer;

/** Restores a MultiLayerNetwork with its updater, saves it again, and prints the seconds that saving took. */
public class WriteModel {
    public static void main(String[] arguments) throws Exception {
        Model model = ModelSerializer.restoreMultiLayerNetwork(new File(arguments[0]), true);
        File target = new File(arguments[1]);
        long start = System.nanoTime();
        ModelSerializer.writeModel(model, target, true);
        try (FileChannel written = FileChannel.open(target.toPath(), StandardOpenOption.WRITE)) {
            written.force(true);
        }
        System.out.println((System.nanoTime() - start) / 1e9);
    }
}
