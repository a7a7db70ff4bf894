package crossckpt.oracle;

import crossckpt.oracle.cases.Case;
import crossckpt.oracle.cases.Catalog;
import java.io.File;
import java.io.IOException;
import java.nio.file.Path;
import org.nd4j.shade.jackson.databind.JsonNode;
import org.nd4j.shade.jackson.databind.ObjectMapper;

/** Runs the jobs listed in a JSON file. ND4J takes seconds to start, so one JVM serves many jobs. */
public final class Main {
    private Main() {}

    public static void main(String[] args) throws IOException {
        int failures = 0;
        for (JsonNode job : new ObjectMapper().readTree(new File(args[0]))) {
            try {
                run(job);
            } catch (Exception error) {
                // Carry on, so that one start reports every job that DL4J refuses.
                System.err.println("failed: " + job);
                error.printStackTrace();
                failures++;
            }
        }
        System.exit(failures == 0 ? 0 : 1);
    }

    private static void run(JsonNode job) throws IOException {
        switch (job.get("job").asText()) {
            case "list" -> Catalog.all().stream().map(Case::name).forEach(System.out::println);
            case "build" -> Catalog.named(job.get("case").asText()).build(path(job, "out"));
            case "record" -> Recorder.record(path(job, "zip"), Npz.read(path(job, "data")),
                    job.get("batch_size").asInt(), job.get("steps").asInt()).write(path(job, "out"));
            default -> throw new IllegalArgumentException("unknown job");
        }
    }

    private static Path path(JsonNode job, String key) {
        return Path.of(job.get(key).asText());
    }
}
