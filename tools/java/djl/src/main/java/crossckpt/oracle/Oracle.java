package crossckpt.oracle;

import com.google.gson.JsonArray;
import com.google.gson.JsonElement;
import com.google.gson.JsonParser;

import java.io.IOException;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Paths;

/** Runs the jobs of one JSON file on real DJL, and writes their results to another. */
public final class Oracle {

    private Oracle() {}

    public static void main(String[] args) throws IOException {
        // Checked before any DJL class is loaded: by default its engine contacts a cloud metadata address.
        if (!"true".equals(System.getenv("OPT_OUT_TRACKING"))
                || !"true".equals(System.getenv("DJL_OFFLINE"))
                || !Boolean.getBoolean("offline")) {
            throw new IllegalStateException("Start the oracle through tools/djl_oracle.py, which keeps DJL offline.");
        }
        String jobs = new String(Files.readAllBytes(Paths.get(args[0])), StandardCharsets.UTF_8);
        JsonArray results = new JsonArray();
        for (JsonElement job : JsonParser.parseString(jobs).getAsJsonArray()) {
            results.add(Job.run(job.getAsJsonObject()));
        }
        Files.write(Paths.get(args[1]), results.toString().getBytes(StandardCharsets.UTF_8));
    }
}
