package crossckpt.oracle;

import ai.djl.ndarray.NDArray;
import ai.djl.ndarray.NDManager;
import ai.djl.ndarray.types.DataType;
import ai.djl.ndarray.types.Shape;

import com.google.gson.JsonArray;
import com.google.gson.JsonObject;

import java.nio.ByteBuffer;
import java.util.Arrays;
import java.util.Base64;
import java.util.Locale;

/** Arrays as the launcher exchanges them: a NumPy type name, a shape and base64 bytes. */
final class JsonArrays {

    private JsonArrays() {}

    static NDArray decode(NDManager manager, JsonObject json) {
        byte[] bytes = Base64.getDecoder().decode(json.get("data").getAsString());
        ByteBuffer buffer = manager.allocateDirect(bytes.length).put(bytes);
        buffer.rewind();
        DataType dataType = DataType.valueOf(json.get("dtype").getAsString().toUpperCase(Locale.ROOT));
        return manager.create(buffer, shape(json.getAsJsonArray("shape")), dataType);
    }

    static JsonObject encode(NDArray array) {
        JsonArray shape = new JsonArray();
        Arrays.stream(array.getShape().getShape()).forEach(size -> shape.add(size));
        JsonObject json = new JsonObject();
        json.addProperty("dtype", array.getDataType().name().toLowerCase(Locale.ROOT));
        json.add("shape", shape);
        json.addProperty("data", Base64.getEncoder().encodeToString(array.toByteArray()));
        return json;
    }

    static Shape shape(JsonArray json) {
        long[] sizes = new long[json.size()];
        Arrays.setAll(sizes, axis -> json.get(axis).getAsLong());
        return new Shape(sizes);
    }
}
